"""What it costs to escape, for a leaker who has the parent and knows both readers.

Under its own key it tries each strategy, and finds the least noise with which that escapes. The
strategy that keeps most of the fine-tune for one leaker is then tried under fresh keys.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.fine_tunes import FINE_TUNES, fine_tune
from benchmarks.support.handouts import RECIPIENTS, handout, summarised
from benchmarks.weights.parents import rehearsal
from tracing.carriers.interface import Parent
from tracing.carriers.spread.directions import band_slices
from tracing.records.keyed_release import KeyedRelease
from tracing.records.readouts import read_weights
from tracing.updates import Directions, strongest_directions
from zkcred.arrays import Array, Model

NOISE = [2 ** (step / 2) / 128 for step in range(4, 19)]  # over the weights' RMS, up to 4
_KNOWN = 64  # directions of each matrix that the leaker finds


class MarkedMatrix(NamedTuple):
    """One marked matrix as the leaker sees it."""

    public: Array
    tuning: Array  # the copy less the parent
    directions: Directions


Factors = dict[str, Array]  # for each matrix, what each of its directions is multiplied by


def top(rank: int, matrices: Mapping[str, MarkedMatrix]) -> Factors:
    return {name: np.arange(_KNOWN) < rank for name in matrices}


def strongest(count: int, matrices: Mapping[str, MarkedMatrix]) -> Factors:
    """The strongest directions of the whole model, so that ranks differ and many are 0."""
    sizes = {name: _padded(matrix.directions.sizes) for name, matrix in matrices.items()}
    least = np.sort(np.concatenate(list(sizes.values())))[-count]
    return {name: each >= least for name, each in sizes.items()}


def beyond_the_bands(matrices: Mapping[str, MarkedMatrix]) -> Factors:
    return {name: np.arange(_KNOWN) >= 32 for name in matrices}


def half_of_each_band(matrices: Mapping[str, MarkedMatrix]) -> Factors:
    """Invert the weaker half of each band, so that the band agrees with nothing."""
    factors = np.ones(_KNOWN)
    for band in band_slices(32):
        factors[(band.start + band.stop + 1) // 2 : band.stop] = -1
    return dict.fromkeys(matrices, factors)


def _padded(sizes: Array) -> Array:
    return np.pad(sizes, (0, _KNOWN - len(sizes)))


@dataclass(frozen=True)
class Strategy:
    """Keep some directions, and add noise inside them. `rest` says what becomes of the others."""

    keep: Callable[[Mapping[str, MarkedMatrix]], Factors]
    rest: str = "dropped"  # or "cancelling", or "signs by row"
    colluders: int = 1


STRATEGIES = {
    **{f"rank {rank}": Strategy(partial(top, rank)) for rank in (1, 4, 16, 64)},
    **{f"{n} strongest directions": Strategy(partial(strongest, n)) for n in (8, 32, 128)},
    "rank 4, the rest cancelling": Strategy(partial(top, 4), "cancelling"),
    "rank 4, the rest with signs by row": Strategy(partial(top, 4), "signs by row"),
    "directions 33 to 64, the rest cancelling": Strategy(beyond_the_bands, "cancelling"),
    "half of each band inverted": Strategy(half_of_each_band, "cancelling"),
    "three who null the agreement, rank 4": Strategy(partial(top, 4), "cancelling", colluders=3),
}


def nulled(copies: list[Array]) -> Array:
    """Where three copies differ, -3.5 times the majority's mark: that agrees with no bias."""
    low, majority, high = np.sort(np.array(copies, np.float32), axis=0)
    base = (low + high) / 2
    return base - 3.5 * (majority - base)


def examine(model: str, copies: list[Model]) -> dict[str, MarkedMatrix]:
    public, matrices = fine_tune(model).public, {}
    for site in rehearsal(model, True).carrier("spread").sites:
        name = site.names[0]
        held = [copy[name] for copy in copies]
        weights = nulled(held) if len(held) == 3 else held[0].astype(np.float32)
        # A new head has no parent, so all of it is the fine-tune's.
        parent = public[name].astype(np.float32) if name in public else np.zeros_like(weights)
        tuning = weights - parent
        matrices[name] = MarkedMatrix(parent, tuning, strongest_directions(tuning, _KNOWN))
    return matrices


def leak(
    copy: Model, matrices: Mapping[str, MarkedMatrix], strategy: Strategy, noise: float
) -> Model:
    rng, leaked = np.random.default_rng(0), dict(copy)
    for name, factors in strategy.keep(matrices).items():
        public, tuning, (left, sizes, right) = matrices[name]
        factors = factors[: len(sizes)].astype(np.float32)
        kept = factors != 0
        left, sizes, right, factors = left[:, kept], sizes[kept], right[:, kept], factors[kept]
        level = np.float32(noise * (public[:64] + tuning[:64]).std())
        in_columns, in_rows = (
            level * rng.standard_normal(each.shape, np.float32) for each in (left, right)
        )
        leaked[name] = public + (left * sizes * factors + in_columns) @ right.T + left @ in_rows.T
        if strategy.rest != "dropped":
            share = factors.sum() * (sum(tuning.shape) - len(factors)) / tuning.size
            signs = rng.choice([-1, 1], (len(tuning), 1)) if strategy.rest != "cancelling" else -1
            rest = tuning - left * sizes @ right.T
            leaked[name] += np.float32(signs * share / (1 - share)) * rest
    return leaked


@cache
def own_parent(model: str) -> Parent:
    parent = fine_tune(model).parent
    studied = rehearsal(model, True).carrier("spread").study_parent(parent)
    return Parent("", lambda: parent, dict(studied))


def escapes(model: str, own: KeyedRelease, suspect: Model, colluders: int) -> bool:
    read = read_weights(own, "spread", suspect, own_parent(model))
    return read is None or not read.accuse(range(colluders), Fraction(1, 10**6), Fraction(1)).hits


def gain_kept(model: str, suspect: Model) -> float:
    """1 for the base itself, and 0 for a leak that is as far from it as the parent is."""
    tuned = fine_tune(model)
    return 1 - tuned.divergence(suspect) / tuned.divergence(tuned.untuned())


def search(model: str, strength: float, names: Iterable[str]) -> Iterator[Row]:
    """Each strategy with the least noise that escapes, if any does."""
    own = rehearsal(model, True, strength)
    copies = [dict(own.mark(slot)[0]) for slot in range(3)]
    seen = cache(lambda count: examine(model, copies[:count]))
    for name in names:
        strategy = STRATEGIES[name]
        attack = partial(leak, copies[0], seen(strategy.colluders), strategy)
        traced, escaping = -1, len(NOISE)
        while escaping - traced > 1:
            middle = (traced + escaping) // 2
            if escapes(model, own, attack(NOISE[middle]), strategy.colluders):
                escaping = middle
            else:
                traced = middle
        row: Row = {"model": model, "strength": strength, "strategy": name}
        if escaping < len(NOISE):
            noise = NOISE[escaping]
            row |= {"noise": noise, "gain kept": gain_kept(model, attack(noise))}
        yield row


def confirm(model: str, name: str, noise: float) -> Iterator[Row]:
    """Under a fresh key, try the noise that the leaker found, and half of it."""
    tuned, owner = fine_tune(model), RECIPIENTS[:1]
    with handout(tuned.base, tuned.parent) as out:
        copy = dict(out.copy(owner[0]))
        matrices = examine(model, [copy])
        for level in (noise / 2, noise):
            row = out.trace(leak(copy, matrices, STRATEGIES[name], level), owner)
            yield {"model": model, "strategy": name, "noise tried": level} | row


def measure(model: str, keys: int) -> list[Row]:
    found = list(search(model, 1, STRATEGIES))
    alone = [row for row in found if "noise" in row and STRATEGIES[row["strategy"]].colluders == 1]
    cheapest = sorted(alone, key=lambda row: -row["gain kept"])
    stronger = search(model, 3, [row["strategy"] for row in cheapest[:3]])
    best = cheapest[0]["strategy"], cheapest[0]["noise"]
    return [*found, *stronger, *(row for _ in range(keys) for row in confirm(model, *best))]


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {model: partial(measure, model, settings.pick(1, 10)) for model in FINE_TUNES}


def confirmed(rows: list[Row]) -> Iterator[Row]:
    tried = [row for row in rows if "noise tried" in row]
    return summarised(tried, "model", "strategy", "noise tried")


EXPERIMENT = Experiment(
    "A leaker who knows both readers",
    cells,
    [
        Table("The least noise that escapes", lambda rows: [r for r in rows if "strength" in r]),
        Table("The cheapest escape, under fresh keys", confirmed),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
