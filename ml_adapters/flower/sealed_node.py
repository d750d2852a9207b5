"""The node's side of a sealed hand-out. No reply's content depends on its secret or its copy."""

from logging import ERROR, WARNING
from pathlib import Path

from blake3 import blake3
from flwr.common.logger import log

import tracing
from zkcred import SecretKey
from zkcred.outputs import write_bytes
from zkcred.seals import SealRequest


def request_for(key: SecretKey, records: Path, registry: str, release: str) -> SealRequest:
    """The node's one request for this release, so that a second hand-out sends the same package."""
    name = blake3(f"{registry} {release}".encode()).hexdigest()[:32]
    path = records / f"flower-{name}.request"
    if not path.exists():
        made = SealRequest.make(key, registry=registry, release=release, records=records)
        write_bytes(path, bytes(made))
    return SealRequest.load(path)


def keep_sealed(
    package: bytes, path: Path, key: SecretKey, request: SealRequest, records: Path, head: str
) -> bytes:
    """Open the package into `path`, and return a receipt for it, whether or not it opened."""
    kept = path.with_suffix(".package")
    write_bytes(kept, package, overwrite=True)
    receipt = tracing.Receipt.sign_file(key, kept, head)
    try:
        tracing.unseal(kept, path, key=key, request=request, records=records, overwrite=True)
        kept.unlink()
    except Exception as error:  # whatever it is, Flower would send it to the server
        log(ERROR, "zkcred: the final copy is still sealed in %s: %s", kept, error)
    else:
        log(WARNING, "zkcred: keep %s, and all that is computed from it, from the operator", path)
    return receipt.to_bytes()
