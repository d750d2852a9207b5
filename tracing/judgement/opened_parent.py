"""The parent that a case was read with, as evidence holds it.

A parent that depends on a row can frame that row. So the judge studies the parent itself, rather
than take the operator's directions, and looks for the accused's marks in it.
"""

from collections.abc import Mapping
from fractions import Fraction

from tracing import records
from tracing.carriers.interface import Parent
from tracing.judgement.witnessed_log import WitnessedLog, require
from tracing.records.evidence import Evidence
from tracing.records.finding import Accused, Reading
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import CarrierReadout, read_weights
from zkcred.arrays import Model
from zkcred.errors import InvalidEvidence
from zkcred.model_digest import tensor_digest

_FALSE_REJECTION = Fraction(1, 10**6)
_LEEWAY = 0.99  # on a threshold, since floats do not replay bit for bit


def open_parent(
    evidence: Evidence, log: WitnessedLog, release: KeyedRelease, reading: Reading, before: int
) -> Parent | None:
    if reading.parent is None:
        return None
    logged = [(each.release, each.parent) for each in log.all(records.Studied, before)]
    require((release.name, reading.parent) in logged, "the parent was not logged before the case")
    model = evidence.model(reading.parent)
    carrier = release.carrier(reading.carrier)
    studied = carrier.study_parent(model)
    if studied is None:
        raise InvalidEvidence(f"the parent does not fit the release {release.name!r}")
    is_own = reading.parent == release.terms.parent
    unnoticed = 0 if is_own else carrier.unnoticed_in(model)
    return Parent(reading.parent, lambda: model, studied, unnoticed)


def check_parent(
    read: CarrierReadout, accused: Mapping[int, Accused], public: Model | None
) -> list[str]:
    """Reject a parent that could have framed one of these slots. Return what is left to check.

    `public` is a model that the judge itself got, and knows to be public.
    """
    if read.parent is None or read.parent.digest == read.release.terms.parent:
        return []  # a release's own parent was fixed before any copy left
    parent = read.parent.load()
    if public is not None:
        require(
            _tensors(parent) <= _tensors(public),
            "the case was read with another parent than this one, or with it in another dtype",
        )
        return []
    marks = read_weights(read.release, read.kind, parent, None)
    require(
        marks is None or not marks.accuse(list(accused), _FALSE_REJECTION, Fraction(1)).hits,
        "the parent carries the mark of an accused",
    )
    for slot, entry in accused.items():
        require(
            not read.parent_could_explain(
                slot, entry.reader, entry.score, _LEEWAY * entry.threshold
            ),
            f"the mark of {entry.name!r} could have come from the parent",
        )
    return [
        "That the parent, which was chosen after the release, is a public model and was not made "
        "to fit a row. To check it, give the judge the public model as --parent."
    ]


def _tensors(model: Model) -> set[bytes]:
    """Their digests alone, since files of one model differ in prefixes and in tied names."""
    return {tensor_digest(tensor) for tensor in model.values()}
