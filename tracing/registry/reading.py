"""Read a model with every release's carriers. Suspects and new bases are read alike."""

from collections.abc import Sequence
from typing import cast

from tracing import records
from tracing.carriers.probing import ProbedCarrier
from tracing.formats.packed import unpacked
from tracing.records.readouts import CarrierReadout, read_weights
from tracing.records.suspects import Answers, Transcript, answers_model, probes_digest
from tracing.registry.parents import known_parent, own_parent
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest


def read_suspect(
    store: Store,
    releases: Sequence[Release],
    weights: Model | None,
    answers: Sequence[Answers],
    parent: str = "",
) -> list[CarrierReadout]:
    """One readout for each carrier of `releases` that reads the answers or the weights.

    `parent` is a digest. Where it was studied, it takes the place of a release's own parent.
    """
    answered: dict[records.Observation, Model] = {}
    for given in answers:
        stored = answers_model(given.answers)
        answered[records.Observation(probes_digest(given.probes), digest(stored).hex())] = stored
    if len({seen.probes for seen in answered}) < len(answered):
        raise MalformedInput("one set of probes is answered twice; trace each set of answers alone")
    readouts = [
        readout for pair in answered.items() for readout in _read_answers(store, releases, *pair)
    ]
    if weights is None:
        return readouts
    weights = unpacked(weights)
    for release in releases:
        for kind in release.kinds:
            chosen = known_parent(store, release, kind, parent) if parent else None
            public = chosen or own_parent(store, release, kind)
            if readout := read_weights(release, kind, weights, public):
                readouts.append(readout)
    return readouts


def read_transcript(release: Release, transcript: Transcript) -> CarrierReadout:
    name = digest(transcript.stored).hex()
    readout = transcript.read(release.carrier("spread"), transcript.stored, None)
    seen = records.Observation(name, name)
    return CarrierReadout(release, "spread", readout, seen, transcript.stored)


def _read_answers(
    store: Store, releases: Sequence[Release], seen: records.Observation, stored: Model
) -> list[CarrierReadout]:
    """Releases that were made on the same inputs can have the same probes, and each reads them."""
    with store.reading() as log:
        asked = [each for each in log.all(records.Probed) if each.digest == seen.probes]
    if not asked:
        raise MalformedInput(
            "this registry did not make these probes; use the file as it was written"
        )
    if stored["answers"].shape[:1] != (asked[0].count,):
        raise MalformedInput(
            f"{asked[0].count:,} probes need as many rows of answers, with NaN for a gap, "
            f"not an array of shape {stored['answers'].shape}"
        )
    by_name = {release.name: release for release in releases}
    readouts, misfit = [], None
    for probed in asked:
        if release := by_name.get(probed.release):
            carrier = cast(ProbedCarrier, release.carrier(probed.carrier))
            kind = carrier.answer_kind(labels=probed.labels)
            try:
                readout = carrier.read_answers(stored["answers"], kind)
            except MalformedInput as error:  # they may have another release's width
                misfit = error
            else:
                readouts.append(CarrierReadout(release, probed.carrier, readout, seen, stored))
    if misfit and not readouts:
        raise misfit
    return readouts
