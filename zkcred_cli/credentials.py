"""The commands keygen, prove and verify."""

import os
import sys
from pathlib import Path

import click

import zkcred
from tracing import open_model
from tracing.formats import Limits
from zkcred.outputs import require_free, write_bytes
from zkcred_cli.options import PATH, force_option, limit_options

PASSPHRASE_VARIABLE = "ZKCRED_PASSPHRASE"
_MAX_PROOF_BYTES = 1 << 20  # far above any proof, so a longer file fails on its length
_NOT_A_WHOLE_PROOF = "format", "version", "length"

_model_option = click.option("--model", type=PATH, required=True, help="A model file or folder.")
_context_option = click.option(
    "--context",
    default="",
    show_default=False,
    help="Text that prover and verifier agree on, such as a nonce that the verifier chose.",
)


@click.command()
@click.argument("path")
@click.option(
    "--lock",
    is_flag=True,
    help=f"Ask for a passphrase, and encrypt the key. Setting {PASSPHRASE_VARIABLE} does too.",
)
@click.option("--category", type=click.Choice([1, 5]), default=1, help="NIST security category.")
@force_option
def keygen(path: str, lock: bool, category: int, force: bool) -> None:
    """Make a credential: PATH.key, which stays secret, and PATH.pub."""
    if os.path.basename(path) in ("", ".", ".."):  # noqa: PTH119 (Path drops a trailing slash)
        raise zkcred.MalformedInput(f"{path!r} names no file; end it with a name, such as alice")
    secret, public = Path(f"{path}.key"), Path(f"{path}.pub")
    for output in (secret, public):
        require_free(output, overwrite=force)
    passphrase = os.environ.get(PASSPHRASE_VARIABLE)
    if lock and passphrase is None:
        passphrase = _ask(f"New passphrase for {secret}", confirm=True)
    key = zkcred.SecretKey.generate(category=category)
    key.save(secret, passphrase=passphrase, overwrite=force)
    key.public_key.save(public, overwrite=force)
    click.echo(f"Secret key: {secret} ({'locked; ' if passphrase else ''}keep it private)")
    click.echo(f"Public key: {public} (fingerprint {key.public_key.fingerprint})")


@click.command()
@click.option("--key", type=PATH, required=True, help="Your .key file.")
@_model_option
@_context_option
@click.option("-o", "--output", type=PATH, required=True, help="The proof to write.")
@force_option
@limit_options
def prove(key: Path, model: Path, context: str, output: Path, force: bool, limits: Limits) -> None:
    """Prove that you hold a credential, bound to a model and a context."""
    require_free(output, overwrite=force)
    refuse_input_as_output(output, key, model)
    refuse_sealed_copy(model, key, limits)
    with open_model(model, limits=limits) as state:
        secret_key, digest = load_secret_key(key), zkcred.digest(state)
    write_bytes(output, secret_key.prove(digest, context=_encode(context)), overwrite=force)
    click.echo(f"Wrote {output}, a proof for the model with digest {digest.hex()}.")


@click.command()
@click.argument("proof", type=PATH)
@click.option("--public", type=PATH, required=True, help="The prover's .pub file.")
@_model_option
@_context_option
@limit_options
def verify(proof: Path, public: Path, model: Path, context: str, limits: Limits) -> None:
    """Check a proof. The exit status is 0 if it holds and 1 if it does not."""
    public_key = zkcred.PublicKey.load(public)
    with proof.open("rb") as file:
        data = file.read(_MAX_PROOF_BYTES)
    with open_model(model, limits=limits) as state:
        digest = zkcred.digest(state)
    try:
        public_key.verify(data, digest, context=_encode(context))
    except zkcred.InvalidProof as error:
        if error.reason in _NOT_A_WHOLE_PROOF:
            raise zkcred.MalformedInput(f"{proof}: {error}") from error
        raise
    click.echo(f"Valid: the holder of {public} made this proof for this model and context.")


def refuse_input_as_output(output: Path, *inputs: Path) -> None:
    """Not even --force may overwrite a secret key."""
    if output.exists() and any(map(output.samefile, inputs)):
        raise zkcred.MalformedInput(f"{output} is an input of this command; choose another path")


def refuse_sealed_copy(model: Path, key: Path, limits: Limits) -> None:
    """Nothing that is signed may depend on a sealed copy that was opened with this key."""
    from tracing.formats.sealed_model import require_no_sealed_copy

    require_no_sealed_copy(model, zkcred.seals.records_beside(key), limits)


def load_secret_key(path: Path) -> zkcred.SecretKey:
    """Open a .key file. If it is locked, the environment or a prompt gives the passphrase."""
    passphrase = os.environ.get(PASSPHRASE_VARIABLE)
    try:
        return zkcred.SecretKey.load(path, passphrase=passphrase)
    except zkcred.PassphraseError:
        if passphrase is not None:
            raise
    return zkcred.SecretKey.load(path, passphrase=_ask(f"Passphrase for {path}"))


def _ask(question: str, *, confirm: bool = False) -> str:
    if not sys.stdin.isatty():
        raise zkcred.PassphraseError(
            f"the key needs a passphrase and there is no terminal to ask on; "
            f"set {PASSPHRASE_VARIABLE}"
        )
    return str(click.prompt(question, hide_input=True, confirmation_prompt=confirm, err=True))


def _encode(context: str) -> bytes:
    return context.encode("utf-8", "surrogateescape")
