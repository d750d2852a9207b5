"""Choose the inputs to put to a suspect, and log them before any answer is seen."""

from tracing import records
from tracing.carriers.interface import Observed
from tracing.records.suspects import probes_digest
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Array
from zkcred.errors import UnsupportedModel


def draw_probes(store: Store, source: Release, count: int, labels: bool, kind: str | None) -> Array:
    carriers = dict(source.probed_carriers())
    if kind:
        source.carrier_terms(kind)  # refuses a carrier that the release lacks
        carriers = {kind: carriers[kind]} if kind in carriers else {}
    if not carriers:
        raise UnsupportedModel(
            f"{source.name} has no carrier that shows in a model's answers; "
            "make the release with ml_adapters.pytorch.release"
        )
    # Few suspects show their features, so such a carrier is probed only for want of another.
    kind = min(carriers, key=lambda each: Observed.FEATURES in carriers[each].observes)
    probes = carriers[kind].probes(count, carriers[kind].answer_kind(labels=labels))
    record = records.Probed(source.name, kind, count, labels, probes_digest(probes))
    with store.writing() as log:
        logged = [(each.release, each.digest) for each in log.all(records.Probed)]
        if (source.name, record.digest) not in logged:
            log.append(record)
    return probes
