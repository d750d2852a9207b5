"""Delivery receipts: a recipient's proof over its copy's digest and the log's head."""

from dataclasses import dataclass, field
from pathlib import Path

import zkcred
from tracing.formats import DEFAULT_LIMITS, Limits, ModelFile, open_model
from zkcred.errors import MalformedInput, ZkcredError
from zkcred.outputs import PathLike

MAX_BYTES = 1 << 20  # several times the longest proof

_MAGIC = b"zkcred receipt 1\n"


@dataclass(frozen=True)
class Receipt:
    """Says "I hold the copy with this digest, and saw the log at this head"."""

    digest: bytes
    head: bytes
    proof: bytes = field(repr=False)

    @classmethod
    def sign(cls, key: zkcred.SecretKey, digest: bytes, head: str) -> "Receipt":
        """Sign for the copy whose `zkcred.digest` is `digest`, at the operator's `head`."""
        context = parse_head(head)
        return cls(
            digest, context, key.prove(digest, context=context, purpose=zkcred.Purpose.RECEIPT)
        )

    @classmethod
    def sign_file(
        cls, key: zkcred.SecretKey, path: PathLike, head: str, *, limits: Limits = DEFAULT_LIMITS
    ) -> "Receipt":
        """Sign for a file or folder as it was received, in any format, or for a package."""
        if zkcred.seals.is_package(path):
            with Path(path).open("rb") as package:
                return cls.sign(key, zkcred.seals.package_digest(package), head)
        with open_received(Path(path), limits) as model:
            if model.unread:  # its digest would be that of some part
                raise MalformedInput(f"{path} was not read whole: {model.unread[0]}")
            return cls.sign(key, zkcred.digest(model), head)

    def verify(self, public_key: zkcred.PublicKey) -> None:
        """Return None, or raise `zkcred.InvalidProof`."""
        public_key.verify(
            self.proof, self.digest, context=self.head, purpose=zkcred.Purpose.RECEIPT
        )

    def to_bytes(self) -> bytes:
        return _MAGIC + self.digest + self.head + self.proof

    @classmethod
    def from_bytes(cls, data: bytes) -> "Receipt":
        body = data.removeprefix(_MAGIC)
        if len(body) == len(data) or len(body) <= 64:
            raise MalformedInput("this is not a whole receipt; make one with `zkcred receipt sign`")
        return cls(body[:32], body[32:64], body[64:])


def open_received(path: Path, limits: Limits) -> ModelFile:
    """What a receipt signs. A file that is no base, such as a GGUF, is read as a suspect is."""
    try:
        return open_model(path, limits=limits)
    except ZkcredError:
        return open_model(path, limits=limits, suspect=True)


def parse_head(text: str) -> bytes:
    """Read a log's head as `zkcred head` prints it, or as an editor saved that."""
    try:
        head = bytes.fromhex(text.removeprefix("\ufeff"))
    except ValueError:
        head = b""
    if len(head) != 32:
        raise MalformedInput(f"a head is the 64 hex digits that `zkcred head` prints, not {text!r}")
    return head
