"""receipt sign and receipt file."""

from pathlib import Path

import click

import tracing
from tracing.formats import Limits
from tracing.records.receipts import MAX_BYTES, parse_head
from zkcred.outputs import require_free, write_bytes
from zkcred_cli.credentials import load_secret_key, refuse_input_as_output, refuse_sealed_copy
from zkcred_cli.options import PATH, force_option, limit_options, registry_argument


@click.group()
def receipt() -> None:
    """Prove that a copy was delivered: the recipient signs, and the operator files."""


@receipt.command()
@click.option("--key", required=True, type=PATH, help="The recipient's secret key.")
@click.option("--model", required=True, type=PATH, help="The copy or package, as it came.")
@click.option("--head", required=True, metavar="HEX", help="The operator's `zkcred head`.")
@click.option("-o", "--output", metavar="RECEIPT", required=True, type=PATH)
@force_option
@limit_options
def sign(key: Path, model: Path, head: str, output: Path, force: bool, limits: Limits) -> None:
    """Sign for a copy and for the log's head."""
    require_free(output, overwrite=force)
    refuse_input_as_output(output, key, model)
    parse_head(head)
    refuse_sealed_copy(model, key, limits)
    signed = tracing.Receipt.sign_file(load_secret_key(key), model, head, limits=limits)
    write_bytes(output, signed.to_bytes(), overwrite=force)
    click.echo(f"Wrote {output}. Send it to the operator, and keep the head.")


@receipt.command()
@registry_argument
@click.argument("path", metavar="RECEIPT", type=PATH)
def file(folder: Path, path: Path) -> None:
    """Verify RECEIPT and add it to the log."""
    registry = tracing.Registry.open(folder)
    with path.open("rb") as stream:
        signed = tracing.Receipt.from_bytes(stream.read(MAX_BYTES))
    click.echo(f"Filed the receipt of {registry.file_receipt(signed)}.")
