"""Check a file that the operator converted from a recipient's copy, before it is delivered.

The check is no investigation. It reads no row but that recipient's, names nobody and is not
charged. spec/registry.md says why that leaves every later verdict as it was.
"""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from tracing import records
from tracing.certificates.screening import find_marks, shows_mark
from tracing.formats import Limits, open_model
from tracing.formats.packed import unpacked
from tracing.models import DescribedModel, describe
from tracing.records.readouts import CarrierReadout, score_readouts
from tracing.records.receipts import open_received
from tracing.registry.log import Recipient
from tracing.registry.reading import read_suspect
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.model_digest import digest as model_digest

# The check is free, so at an investigation's level, someone could try files until one passes for
# an innocent by chance, and have that one traced. At this level no search gets anywhere.
CHANCE_OF_PASSING = Fraction(1, 10**18)


def checked_digest(
    store: Store, release: Release, recipient: Recipient, path: Path, limits: Limits
) -> bytes:
    """The file's digest, if it carries the recipient's mark and shows no other."""
    name = recipient.name
    if release.terms.leads_only:
        raise MalformedInput(f"{release.name} is a training run; deliver from its final release")
    with store.reading() as log:
        if not log.all(records.Copied, release=release.name, name=name):
            raise MalformedInput(
                f"{name!r} has no copy of {release.name}; issue one, and convert that"
            )
    with (
        open_model(path, limits=limits, suspect=True) as converted,
        open_received(path, limits) as signed,
    ):
        if converted.unread:  # that part could be anyone's copy
            raise UnsupportedModel(
                f"{path} was not read whole, so it was not logged: {converted.unread[0]}"
            )
        first = read_suspect(store, [release], converted, ())
        readouts = list(first)
        shows_recipient = _shows(first, release.name, recipient.slot)
        if signed.specs != converted.specs:  # a receipt covers only a checkpoint's model
            in_signed = read_suspect(store, [release], signed, ())
            shows_recipient &= _shows(in_signed, release.name, recipient.slot)
            readouts += in_signed
        # The same words for another's copy as for the base, or this would be a trace for free.
        if not shows_recipient:
            raise UnsupportedModel(
                f"{path} does not trace to {name!r} beyond doubt, so it was not logged; convert "
                f"that recipient's own copy of {release.name}, and quantise it less if you did"
            )
        weights = unpacked(converted)
        readouts += _read_second_copies(store, release, weights, first)
        is_mixed = any(
            shows_mark(each.readout.values, each.code)
            for each in _read_other_releases(store, release, weights)
        )
        digest = model_digest(signed)
    with store.reading() as log:
        is_anothers = log.holders(digest.hex()) not in ({}, {recipient.slot: release.name})
        is_own_model = store.doubts(log).against_suspect(digest.hex())
    marks = (find_marks(each.readout.values, each.code, [recipient.slot]) for each in readouts)
    is_mixed |= any(found and found.others for found in marks)
    if is_anothers or is_own_model or is_mixed:
        raise UnsupportedModel(
            f"{path} holds more than the copy of {name!r}, so a leak of it could name someone "
            "else, or nobody, and it was not logged; convert that copy alone"
        )
    return digest


def _read_second_copies(
    store: Store, release: Release, model: Model, readouts: list[CarrierReadout]
) -> Iterator[CarrierReadout]:
    """A reading takes one tensor for each weight. So set those aside, and read what is left."""
    specs = describe(model)
    while True:
        used = {name for each in readouts if each.readout.related for name in each.readout.sources}
        left = {name: spec for name, spec in specs.items() if name not in used}
        if len(left) in (0, len(specs)):
            return
        specs = left
        readouts = read_suspect(store, [release], DescribedModel(left, model.__getitem__), ())
        yield from readouts


def _read_other_releases(store: Store, own: Release, model: Model) -> Iterator[CarrierReadout]:
    """Only those that can certify a row. A base may have inherited the marks of the rest."""
    with store.reading() as log:
        doubts, recorded = store.doubts(log), log.all(records.Released)
    for terms in recorded:
        if terms.name != own.name and not doubts.against_release(terms):
            other = Release(store, terms)
            first = read_suspect(store, [other], model, ())
            yield from first
            yield from _read_second_copies(store, other, model, first)


def _shows(readouts: list[CarrierReadout], release: str, slot: int) -> bool:
    scored = score_readouts(readouts, {release: [slot]}, CHANCE_OF_PASSING)
    return any(hit.tail == "positive" for _, result in scored for hit in result.hits)
