"""The parent that a case was read with, as evidence holds it.

A parent that depends on a row can frame that row. So the judge studies the parent itself, rather
than take the operator's directions, and looks for the accused's marks in it.
"""

from fractions import Fraction

from tracing import records
from tracing.carriers.interface import Parent
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.records.evidence import Evidence
from tracing.records.finding import Reading
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout, read_weights
from zkcred.errors import InvalidEvidence

_FALSE_REJECTION = Fraction(1, 10**6)


def open_parent(
    evidence: Evidence, log: WitnessedLog, release: KeyedRelease, reading: Reading, before: int
) -> Parent | None:
    if reading.parent is None:
        return None
    logged = [(each.release, each.parent) for each in log.all(records.Studied, before)]
    require((release.name, reading.parent) in logged, "the parent was not logged before the case")
    model = evidence.model(reading.parent)
    studied = release.carrier(reading.carrier).study_parent(model)
    if studied is None:
        raise InvalidEvidence(f"the parent does not fit the release {release.name!r}")
    return Parent(reading.parent, lambda: model, studied)


def check_parent(read: CarrierReadout, slots: list[int], public: str | None) -> list[str]:
    """Reject a parent that has one of these marks. Return what is left for the judge to check.

    `public` is the digest of a model that the judge itself got, and knows to be public.
    """
    if public is not None and read.parent is not None:
        require(public == read.parent.digest, "the case was read with another parent than this one")
        return []
    if read.parent is None or read.parent.digest == read.release.terms.parent:
        return []  # a release's own parent was fixed before any copy left
    marks = read_weights(read.release, read.kind, read.parent.load(), None)
    require(
        marks is None or not marks.accuse(slots, _FALSE_REJECTION, Fraction(1)).hits,
        "the parent carries the mark of an accused",
    )
    return [
        "That the parent, which was chosen after the release, is a public model and was not made "
        "to fit a row. To check it, give the judge the public model as --parent."
    ]
