"""request and unseal: the recipient's side of a sealed copy."""

from pathlib import Path

import click

import tracing
from tracing.formats import Limits
from tracing.progress import shown
from zkcred.outputs import require_free, write_bytes
from zkcred.seals import SealRequest, records_beside
from zkcred_cli.credentials import load_secret_key, refuse_input_as_output
from zkcred_cli.options import PATH, force_option, limit_options

_key_option = click.option("--key", required=True, type=PATH, help="Your .key file.")


@click.command()
@_key_option
@click.option("--registry", required=True, metavar="ID", help="The id of the operator's registry.")
@click.option("--release", required=True, metavar="V", help="The release to ask for.")
@click.option("-o", "--output", metavar="REQUEST", required=True, type=PATH)
@force_option
def request(key: Path, registry: str, release: str, output: Path, force: bool) -> None:
    """Ask for a sealed copy, which the operator cannot rebuild.

    The copy spells a secret that only you know. By signing, you accept that you answer for any
    disclosure of that secret, including through the copy or anything computed from it.
    """
    require_free(output, overwrite=force)
    refuse_input_as_output(output, key)
    secret, records = load_secret_key(key), records_beside(key)
    made = SealRequest.make(secret, registry=registry, release=release, records=records)
    write_bytes(output, bytes(made), overwrite=force)
    click.echo(f"Wrote {output}. Send it to the operator, and keep both it and {records}.")
    click.echo(f"You signed: {SealRequest.UNDERTAKING}")


@click.command()
@click.argument("package", type=PATH)
@_key_option
@click.option("--request", "asked", metavar="REQUEST", required=True, type=PATH)
@click.option("-o", "--output", metavar="OUT", required=True, type=PATH)
@click.option("--digest", metavar="HEX", help="Open it only if it has this digest.")
@click.option("--allow-code", is_flag=True, help="Accept a folder with files that could be run.")
@force_option
@limit_options
def unseal(
    package: Path,
    key: Path,
    asked: Path,
    output: Path,
    digest: str | None,
    allow_code: bool,
    force: bool,
    limits: Limits,
) -> None:
    """Open PACKAGE, and write your copy in the format of the operator's model."""
    try:
        expected = None if digest is None else bytes.fromhex(digest)
    except ValueError as error:
        raise click.UsageError("--digest takes the hex digits that `issue` printed.") from error
    refuse_input_as_output(output, key, asked, package)
    own, secret = SealRequest.load(asked), load_secret_key(key)
    with shown():
        opened = tracing.unseal(
            package,
            output,
            key=secret,
            request=own,
            records=records_beside(key),
            digest=expected,
            allow_code=allow_code,
            overwrite=force,
            limits=limits,
        )
    click.echo(f"Wrote {output}, from the package with digest {opened.hex()}.")
    click.echo(
        "Whoever sees this copy can read your secret from it, and prove that it left you. So can "
        "an operator who sees its answers. Keep both from the operator, with all that you compute "
        "from them. Sign a receipt for the package, never for the copy."
    )
