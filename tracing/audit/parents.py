"""The attacks that an audit adds for a fine-tune of a public parent, or for an adapter."""

from functools import partial

from tracing import attacks
from tracing.attacks import Attack, alone
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.directions import align_parent, frozen_tensors
from zkcred.arrays import Model

_RANKS = (2, 8, 32)


def with_parent(carrier: SpreadCarrier, parent: Model | None) -> list[Attack]:
    """The first is one that the strength of the mark decides."""
    if carrier.marks_adapter:
        return _on_adapter(carrier, parent)
    return [] if parent is None else _on_fine_tune(carrier, parent)


def _on_adapter(carrier: SpreadCarrier, parent: Model | None) -> list[Attack]:
    unmerged = [alone("change of basis", attacks.rebased), alone("half the rank", attacks.rank_cut)]
    if parent is None:
        return unmerged
    merged = partial(carrier.merged, parent=parent)
    return [
        alone("merged, int4", lambda copy: attacks.quantised(merged(copy), 4)),
        alone("merged", merged),
        Attack("merged average of 3", 3, lambda copies: merged(attacks.average(copies))),
        *unmerged,
    ]


def _on_fine_tune(carrier: SpreadCarrier, parent: Model) -> list[Attack]:
    base, marked = carrier.context.base, [name for site in carrier.sites for name in site.names]
    public: Model = align_parent(base, parent, marked) or {}

    def extraction(copy: Model, rank: int) -> Model:
        return attacks.quantised(attacks.extracted(copy, public, rank), 4)

    battery = [alone(f"rank {r} extracted, int4", partial(extraction, rank=r)) for r in _RANKS]
    battery.append(
        alone("rank 8 as an adapter", partial(attacks.extracted_adapter, parent=public, rank=8))
    )
    frozen = (frozen_tensors(base, parent) or set()) & public.keys()
    known = sum(site.size for site in carrier.sites if site.names[0] in frozen)
    if known:
        times = min(1, sum(site.size for site in carrier.sites) / known - 1)
        invert = partial(attacks.frozen_inverted, parent=public, names=frozen, times=times)
        battery.append(alone("frozen matrices inverted", invert))
    return battery
