"""The records of a registry's log, and the hash chain over them (spec/registry.md).

Code elsewhere writes `records.Issued` and so on. The other modules of this package hold what else
the operator and the judge both work with. Every digest, id and commitment here is in hex.
"""

from typing import Any, Literal, TypeAlias

import msgspec
from blake3 import blake3

from tracing.codes import Scheme
from tracing.derivation import derive
from tracing.records.finding import CopyRecord, Lead

FORMAT = 2
EMPTY_HEAD = bytes(32)

# Why rows were demoted: a base was refused for their marks, a release was declared as trained on
# them, evidence disclosed them, the operator asked for it, or their history was lost.
Cause: TypeAlias = Literal["refusal", "declaration", "evidence", "operator", "rollback"]


class _Record(msgspec.Struct, frozen=True, kw_only=True, tag_field="type", omit_defaults=True):
    """Each kind's tag and field names are stored data. Its class name is not."""

    time: str = ""  # UTC by the operator's clock; nothing rests on it


class Private(_Record, frozen=True, kw_only=True):
    """A record that names recipients. The chain holds only its `Hidden` form."""

    salt: str = ""  # random, so that the hidden form gives nothing away; empty in format 1


class Hidden(_Record, frozen=True, tag="hidden"):
    """All that a judge sees of a private record, unless the evidence opens it."""

    kind: str
    commitment: str
    release: str = ""  # this and the row are shown for `issued` alone
    row: str = ""


class Created(_Record, frozen=True, tag="created"):
    format: int
    registry: str  # its id
    total_budget: str


class CarrierTerms(msgspec.Struct, frozen=True):
    """What a release fixes about one of its carriers."""

    kind: str
    scheme: Scheme
    share: int  # its weight when a budget is divided among the carriers
    settings: dict[str, Any]
    arrays: str | None  # digest of what the carrier learnt from the base
    commitment: str = ""  # to the carrier's key and the biases; empty in format 1


class Released(_Record, frozen=True, tag="released"):
    """Fixes, before any copy leaves, everything that a verdict on this release depends on."""

    name: str
    base: str  # its digest
    key_commitment: str
    capacity: int
    carriers: list[CarrierTerms]
    layout: str | None  # the hash of the stored layout of the base's file
    trained_on: list[str]
    leads_only: bool
    key_label: str = ""  # an input to the derivation of its key; empty in format 1
    parent: str = ""  # the digest of the public model that the base was fine-tuned from

    @property
    def discloses_single_rows(self) -> bool:
        """Whether evidence can disclose single rows. In format 1 it must give up the whole key."""
        return all(carrier.commitment for carrier in self.carriers)

    @property
    def certifies_rounds(self) -> bool:
        """Whether this is a training run whose copies hold personal patterns beside the rows."""
        return self.leads_only and "patterns" in self.carriers[0].settings

    def models(self) -> list[str]:
        """The digests of the stored models that a readout needs."""
        arrays = (carrier.arrays for carrier in self.carriers)
        return [self.base, *filter(None, [*arrays, self.parent])]


class Studied(_Record, frozen=True, tag="studied"):
    """A parent showed no marks, and was stored with what one carrier made of it."""

    release: str
    carrier: str
    parent: str  # its digest
    arrays: str  # their digest; empty if the carrier needs none
    unnoticed: float = 0  # the share of a mark that it could hold all the same


class Upgraded(_Record, frozen=True, tag="upgraded"):
    """Sums up a log of format 1, whose records show names, so that evidence can start here."""

    format: int
    registry: str
    total_budget: str
    spent: str
    releases: list[Released]


class Enrolled(Private, frozen=True, tag="enrolled"):
    recipients: list[tuple[str, str | None]]  # name and public key


class Revoked(Private, frozen=True, tag="revoked"):
    name: str


class Rekeyed(Private, frozen=True, tag="rekeyed"):
    name: str
    old_key: str | None
    new_key: str


class Issued(Private, frozen=True, tag="issued"):
    """From here on, a copy with this recipient's row may have left the registry."""

    release: str
    name: str
    row: str = ""  # its id, which commits to its bits
    public_key: str | None = None  # the recipient's at the time


class Copied(Private, frozen=True, tag="copied"):
    """A copy was finished. A recipient has one `Issued`, and one of these for each digest."""

    release: str
    name: str
    digest: str
    converted: str = ""  # the name of the file, if the operator's own tools made it from a copy

    def shown(self, receipt: str | None) -> CopyRecord:
        """`receipt` is when one was filed for it."""
        return CopyRecord(self.time, self.digest, receipt, self.converted or None)


class Receipted(Private, frozen=True, tag="receipted"):
    """The recipient signed for the copy with this digest, and for this head of the log."""

    release: str
    name: str
    digest: str
    head: str
    proof: str  # its hash
    public_key: str | None = None  # the signer's; in format 1, always the enrolled one


class RoundBegun(_Record, frozen=True, tag="round"):
    """A certified round, from the second on, with the digest of its base."""

    release: str
    number: int
    base: str


class Patterned(Private, frozen=True, tag="patterned"):
    """This recipient's copy of the round in progress holds the pattern with this commitment."""

    release: str
    name: str
    commitment: str


class Sealed(Private, frozen=True, tag="sealed"):
    """The recipient's request for a sealed copy got the package with this digest, and no other."""

    release: str
    name: str
    request: str  # its id
    commitment: str  # to the recipient's secret
    proof: str  # the hash of the signed request
    package: str


class SealRead(Private, frozen=True, tag="seal-read"):
    """The suspect of this case gave away the secret of this request."""

    case: str
    release: str
    name: str
    request: str
    secret: str


class Probed(_Record, frozen=True, tag="probed"):
    """Probes with this digest were handed out, to be put to a suspect."""

    release: str
    carrier: str
    count: int
    labels: bool  # whether top labels were asked for, and not the carrier's usual answers
    digest: str


class Observation(msgspec.Struct, frozen=True):
    """The digests of some probes, and of a suspect's answers to them."""

    probes: str
    answers: str

    @property
    def is_transcript(self) -> bool:
        """Whether one stored model holds both, for inputs that the registry did not hand out."""
        return self.probes == self.answers


class Charged(_Record, frozen=True, tag="charged"):
    """One investigation. The finding is hidden, since evidence of another case shows this log."""

    case: str
    budget: str
    suspect: str | None  # the digest of its weights, if those were read
    observations: list[Observation]
    finding: str  # a commitment
    spent: str = ""  # by all cases up to this one


class CaseNotes(Private, frozen=True, tag="annotated"):
    """The parts of a case that concern others than the accused, and so stay out of its evidence."""

    case: str
    leads: list[Lead]
    helping_slots: dict[str, list[int]]  # by release: whom the decoder took as fellow colluders


class KeyDisclosed(_Record, frozen=True, tag="opened"):
    """Evidence has disclosed the whole key of a release of format 1."""

    release: str
    case: str


class Demoted(_Record, frozen=True, tag="demoted"):
    """From here on these rows, or with None all of the release's, give leads only."""

    release: str
    rows: list[str] | None
    cause: Cause
    source: str = ""  # the case of the evidence, or the release that was declared
    model: str = ""  # digest of the operator's own model, which holds the marks
    closed: bool = False  # whether they get no more copies either


class RolledBack(_Record, frozen=True, tag="rolled-back"):
    """The log once had `heads` that it now lacks. The other fields say what the lost part held."""

    heads: list[str]
    spent: str
    demotions: list[Demoted]
    lost_revocation: bool  # or a change of key
    all_known: bool  # False if more may have been spent, demoted or revoked, as on another machine


class Reconciled(_Record, frozen=True, tag="reconciled"):
    """Ends a rollback. The random `epoch` keeps later releases' keys apart from lost ones."""

    spent: str
    epoch: str


Record: TypeAlias = (
    Created | Upgraded | Enrolled | Revoked | Rekeyed | Released | Issued | Copied | Receipted
    | Studied | Probed | Charged | CaseNotes | KeyDisclosed | Demoted | RolledBack | Reconciled
    | RoundBegun | Patterned | Sealed | SealRead | Hidden
)  # fmt: skip

decode_record = msgspec.json.Decoder[Record](Record).decode


def tag_of(kind: _Record | type[_Record]) -> str:
    return str(kind.__struct_config__.tag)


def public_form(record: Record, body: bytes) -> bytes:
    """The text that the chain holds for `record`, whose stored text is `body`."""
    if not isinstance(record, Private) or not record.salt:
        return body
    shown = (record.release, record.row) if isinstance(record, Issued) else ()
    commitment = blake3(body, derive_key_context="zkcred v2 record").hexdigest()
    return msgspec.json.encode(Hidden(tag_of(record), commitment, *shown))


def next_head(head: bytes, text: bytes) -> bytes:
    return blake3(head + text, derive_key_context="zkcred v1 log").digest()


def commit(secret: bytes, message: bytes = b"") -> str:
    """Bind to `secret` and `message`, and hide both as long as the 32-byte secret is random."""
    return blake3(secret + message, derive_key_context="zkcred v1 commitment").hexdigest()


def proof_hash(proof: bytes) -> str:
    return blake3(proof).hexdigest()


def slot_of(registry: str, enrolment: Enrolled, name: str, public_key: str | None) -> int:
    """The index of a recipient's row in every code: 62 bits of a hash, which fit SQLite's integers.

    It is not a running number or a hash of the name alone, because a restored registry could give
    those to a second person, who would be accused of the first one's leak. A name with a key is one
    person's, so enrolling both again recovers the row. Without a key, the row is random.
    """
    if not enrolment.salt:  # format 1
        hashed = derive(bytes.fromhex(registry), "slot", name)
    elif public_key:
        hashed = derive(bytes.fromhex(registry), "slot", name, public_key)
    else:
        hashed = derive(bytes.fromhex(enrolment.salt), "slot", name)
    return int.from_bytes(hashed[:8], "big") >> 2
