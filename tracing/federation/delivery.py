"""One client's copy of one round, and the way to take its mark out of what comes back."""

import math
from dataclasses import dataclass, field

import numpy as np

from tracing.carriers.interface import Row
from tracing.carriers.rounds.carrier import Round
from tracing.federation.tensors import checked, moved, widened
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput

_LEAST_KEPT = 2 / 3  # of the mark: training keeps about nine tenths, another client's copy half
_SIGNIFICANT = 5.0  # standard errors


@dataclass(frozen=True)
class Update:
    """A returned model, less the copy that was sent."""

    changes: dict[str, Array] = field(repr=False)
    derived: bool  # whether the returned weights are nearer to the copy than to zero


@dataclass(frozen=True)
class Delivery:
    """It holds no copy, but makes it again, so a round of any size costs one model of memory."""

    client: str
    round: Round
    row: Row = field(repr=False)

    def subtract_copy(self, returned: ModelLike) -> Update:
        """Subtract the copy from the tensors returned, or refuse what came from another copy."""
        sent, base = self.round.mark(self.row).model, self.round.base
        marked = {name for site in self.round.sites for name in site.names}
        changes = {}
        drift = size = echo = energy = variance = 0.0
        for name, tensor in checked(returned, base, f"the model of {self.client!r}"):
            copy = widened(sent[name] if name in marked else base[name])
            changes[name] = change = np.zeros(copy.shape, copy.dtype)
            # A mask's infinities do not subtract, and they are never among the marked weights.
            np.subtract(tensor, copy, out=change, where=name in marked or tensor != copy)
            if name in marked:
                mark = copy - widened(base[name])
                echoes = mark * change
                drift += float(np.vdot(change, copy))
                size += float(np.vdot(copy, copy))
                echo += float(np.vdot(mark, change))
                energy += float(np.vdot(mark, mark))
                variance += float(np.vdot(echoes, echoes))
        derived = size + drift >= size / 2
        if derived and energy + echo + _SIGNIFICANT * math.sqrt(variance) < _LEAST_KEPT * energy:
            raise MalformedInput(
                f"the model of {self.client!r} was not trained from its copy of round "
                f"{self.round.number}, so another mark would enter the base; leave it out"
            )
        return Update(changes, derived)

    def restore(self, returned: ModelLike) -> Model:
        """What the client would have returned had it been sent the base: base + (returned - sent).

        Anything that does not derive from the copy, such as a difference, has no mark to remove.
        """
        update, base = self.subtract_copy(returned), self.round.base
        if not update.derived:
            return as_model(returned)
        return {name: moved(base[name], change) for name, change in update.changes.items()}
