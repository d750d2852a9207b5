"""How much of its copy, and of the copy's mark, a reply holds; and why one cannot be folded."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass

import numpy as np

from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.grids import find_grid
from tracing.carriers.spread.sites import matrix_shape
from zkcred.arrays import Array, Model

_LEAST_WEIGHTS = 1 / 2  # of the copy: below this, a reply is nearer to zero than to the copy
_LEAST_MARK = 2 / 3  # training keeps about nine tenths, another client's copy half
_REPLACED = 1 / 4  # of a tensor's weights, or of its mark
_SIGNIFICANT = 5.0  # standard errors

# Copies under added noise gave a lead down to about these levels.
_TRACEABLE_ERRORS = 12.0
_RECOGNISABLE_COSINE = 0.4


@dataclass(frozen=True)
class Resemblance:
    """Sums over weights, with s the copy that was sent, m its mark and d = returned - s."""

    size: float = 0.0  # <s, s>
    drift: float = 0.0  # <s, d>
    distance: float = 0.0  # <d, d>
    energy: float = 0.0  # <m, m>
    echo: float = 0.0  # <m, d>
    variance: float = 0.0  # of the echo, if d owed nothing to m

    @classmethod
    def measure(cls, copy: Array, mark: Array, change: Array) -> "Resemblance":
        echoes = mark * change
        return cls(
            size=float(np.vdot(copy, copy)),
            drift=float(np.vdot(copy, change)),
            distance=float(np.vdot(change, change)),
            energy=float(np.vdot(mark, mark)),
            echo=float(np.vdot(mark, change)),
            variance=float(np.vdot(echoes, echoes)),
        )

    @classmethod
    def total(cls, parts: Iterable["Resemblance"]) -> "Resemblance":
        return cls(*(sum(terms) for terms in zip(*map(astuple, parts), strict=True)))

    def without_mark(self) -> "Resemblance":
        """What is left to judge of a reply whose mark may have been rounded away."""
        return Resemblance(self.size, self.drift, self.distance)

    @property
    def weights_kept(self) -> float:
        return 1 + self.drift / self.size if self.size else 1.0

    @property
    def mark_kept(self) -> float:
        return 1 + self.echo / self.energy if self.energy else 1.0

    @property
    def mark_error(self) -> float:
        """The standard error of `mark_kept`."""
        return math.sqrt(self.variance) / self.energy if self.energy else 0.0

    @property
    def cosine(self) -> float:
        """Of the angle between the reply and the copy."""
        squared_norms = self.size * (self.size + 2 * self.drift + self.distance)
        return (self.size + self.drift) / math.sqrt(squared_norms) if squared_norms > 0 else 0.0

    @property
    def lacks_mark(self) -> bool:
        return self.mark_kept + _SIGNIFICANT * self.mark_error < _LEAST_MARK

    @property
    def shows_mark(self) -> bool:
        clear = self.mark_kept > _SIGNIFICANT * self.mark_error
        return self.energy > 0 and clear and not self.lacks_mark

    @property
    def washed_out(self) -> bool:
        """Whether training has moved the weights so far that tracing would probably fail."""
        if not self.energy:
            return False
        faint = self.mark_kept < _TRACEABLE_ERRORS * self.mark_error
        return faint or self.cosine < _RECOGNISABLE_COSINE


def objection(parts: Mapping[str, Resemblance], returned: Model, number: int) -> str | None:
    """Why a reply to a copy of round `number` cannot be folded, as the end of a sentence."""
    whole = Resemblance.total(parts.values())
    lacking = [name for name, part in parts.items() if part.lacks_mark]
    replaced = [name for name in lacking if parts[name].weights_kept < _REPLACED]
    if whole.weights_kept >= _LEAST_WEIGHTS and not whole.lacks_mark and not replaced:
        return None

    # The reply is refused. What follows only chooses the likeliest cause.
    foreign = replaced or [name for name in lacking if parts[name].mark_kept < _REPLACED]
    others = Resemblance.total(part for name, part in parts.items() if name not in foreign)
    left = f"{max(whole.mark_kept, 0):.0%}"
    if lacking and not replaced and all(_is_coarse(returned[name]) for name in lacking):
        return (
            f"is quantised so coarsely that only {left} of its mark is left; "
            "give it as Reply(model, quantised=True), or return 8 bits or more"
        )
    if foreign and others.shows_mark:
        more = f" and {len(foreign) - 1} more" if len(foreign) > 1 else ""
        return (
            f"has tensors that do not come from its copy of round {number} "
            f"({foreign[0]!r}{more}); leave personal layers out of the reply"
        )
    if whole.weights_kept < _LEAST_MARK and whole.cosine > _RECOGNISABLE_COSINE:
        return (
            f"has shrunk to {whole.weights_kept:.0%} of its copy, and its mark with it; "
            "use less weight decay or fewer local steps"
        )
    if whole.weights_kept < _LEAST_WEIGHTS:
        return (
            f"does not derive from its copy of round {number}: it is a difference, zeros or "
            "another model; return whole trained models, not their differences, or give each "
            "as Reply(change, difference=True)"
        )
    return (
        f"was not trained from its copy of round {number}, or its training erased the mark "
        f"({left} is left); leave it out, or use fewer local steps"
    )


def objection_to_difference(whole: Resemblance) -> str | None:
    """The same for a reply that was declared as a difference, and measured as the change."""
    surplus = whole.mark_kept - 1 - _SIGNIFICANT * whole.mark_error
    if whole.weights_kept > 1 + _LEAST_WEIGHTS and whole.drift**2 > whole.size * whole.distance / 2:
        return "is a whole model, and no difference; subtract the copy, or return it as a model"
    if whole.weights_kept < _LEAST_WEIGHTS:  # a smaller base would get a smaller mark
        return "is a difference that takes away over half of its copy; leave it out"
    if surplus > _LEAST_MARK:
        return "is a difference that still holds its mark; subtract the copy that was sent"
    return None


def _is_coarse(tensor: Array) -> bool:
    return find_grid(widen(tensor).reshape(matrix_shape(tensor.shape))) is None
