"""The records of a registry's log, and the hash chain over them (spec/registry.md)."""

from typing import Any, TypeAlias

import msgspec
from blake3 import blake3

from tracing.codes import Scheme
from tracing.derivation import derive

FORMAT = 1
EMPTY_HEAD = bytes(32)


class _Record(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """Each kind's tag and field names are stored data. Its class name is not."""

    time: str = ""  # UTC by the operator's clock; nothing rests on it


class Created(_Record, frozen=True, tag="created"):
    format: int
    registry: str
    total_budget: str


class Enrolled(_Record, frozen=True, tag="enrolled"):
    recipients: list[tuple[str, str | None]]  # name and public key


class Revoked(_Record, frozen=True, tag="revoked"):
    name: str


class CarrierTerms(msgspec.Struct, frozen=True):
    kind: str
    scheme: Scheme
    share: int
    settings: dict[str, Any]
    arrays: str | None  # digest of what the carrier learnt from the base


class Released(_Record, frozen=True, tag="released"):
    """Fixes, before any copy leaves, everything that a verdict on this release depends on."""

    name: str
    base: str
    key_commitment: str
    capacity: int
    carriers: list[CarrierTerms]
    layout: str | None
    trained_on: list[str]
    leads_only: bool

    def models(self) -> list[str]:
        """The digests of the stored models that a readout needs."""
        return [self.base, *(carrier.arrays for carrier in self.carriers if carrier.arrays)]


class Issued(_Record, frozen=True, tag="issued"):
    """From here on, this recipient's row may be in the world."""

    release: str
    name: str


class Copied(_Record, frozen=True, tag="copied"):
    release: str
    name: str
    digest: str


class Receipted(_Record, frozen=True, tag="receipted"):
    release: str
    name: str
    digest: str
    head: str
    proof: str  # its hash


class Probed(_Record, frozen=True, tag="probed"):
    release: str
    carrier: str
    count: int
    labels: bool  # whether top labels were asked for, and not the carrier's usual answers
    digest: str


class Observation(msgspec.Struct, frozen=True):
    probes: str
    answers: str


class Charged(_Record, frozen=True, tag="charged"):
    """One investigation. The finding is hidden, since evidence of another case shows this log."""

    case: str
    budget: str
    suspect: str | None
    observations: list[Observation]
    finding: str  # a commitment


class Opened(_Record, frozen=True, tag="opened"):
    """Evidence has disclosed this release's key."""

    release: str
    case: str


Record: TypeAlias = (
    Created
    | Enrolled
    | Revoked
    | Released
    | Issued
    | Copied
    | Receipted
    | Probed
    | Charged
    | Opened
)

decode_record = msgspec.json.Decoder[Record](Record).decode


def next_head(head: bytes, body: bytes) -> bytes:
    return blake3(head + body, derive_key_context="zkcred v1 log").digest()


def commit(secret: bytes, message: bytes = b"") -> str:
    """Bind to `secret` and `message`, and hide both as long as the 32-byte secret is random."""
    return blake3(secret + message, derive_key_context="zkcred v1 commitment").hexdigest()


def proof_hash(proof: bytes) -> str:
    return blake3(proof).hexdigest()


def slot_of(registry: str, name: str) -> int:
    """The index of a recipient's row in every code: 62 bits of a hash of its name.

    A running number would be handed out twice by a registry restored from a backup, and the
    second holder would then be accused of the first one's leak.
    """
    return int.from_bytes(derive(bytes.fromhex(registry), "slot", name)[:8], "big") >> 2
