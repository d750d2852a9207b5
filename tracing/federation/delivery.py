"""One client's copy of one round, and the way to take its mark out of what comes back."""

import logging
from dataclasses import dataclass, field

import numpy as np

from tracing.carriers.interface import Row
from tracing.carriers.rounds.carrier import Round
from tracing.federation.resemblance import Resemblance, objection
from tracing.federation.tensors import checked, moved, widened
from tracing.models import is_float
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput


@dataclass(frozen=True)
class Delivery:
    """It holds no copy, but makes it again, so a round of any size costs one model of memory."""

    client: str
    round: Round
    row: Row = field(repr=False)
    unsent: frozenset[str] = frozenset()  # the base's tensors that the client did not get

    def subtract_copy(self, returned: ModelLike) -> dict[str, Array]:
        """Subtract the copy from the tensors returned, or refuse what was not trained from it."""
        sent, base, model = self.round.mark(self.row).model, self.round.base, as_model(returned)
        marked = self.round.marked_names - self.unsent
        judged = marked & model.keys()
        if not judged:  # such as a head alone, which can be a difference too
            judged = {name for name in base if name not in self.unsent and _is_matrix(base[name])}
        whose = f"the model of {self.client!r}"
        changes, parts = {}, {}
        for name, tensor in checked(model, base, whose):
            copy = widened(sent[name] if name in marked else base[name])
            changes[name] = change = np.zeros(copy.shape, copy.dtype)
            # A mask's infinities do not subtract, and they are never among the marked weights.
            np.subtract(tensor, copy, out=change, where=name in marked or tensor != copy)
            if name in judged:
                parts[name] = Resemblance.measure(copy, copy - widened(base[name]), change)
        if cause := objection(parts, model, self.round.number):
            raise MalformedInput(f"{whose} {cause}")
        if Resemblance.total(parts.values()).washed_out:
            logging.getLogger("zkcred").warning(
                "training has washed the mark of round %d out of %s, so a leak of it may name "
                "nobody; use fewer local steps or a lower learning rate",
                self.round.number,
                whose,
            )
        return changes

    def restore(self, returned: ModelLike) -> Model:
        """What the client would have returned had it been sent the base: base + (returned - sent).

        It refuses what `fold` would. A difference holds no mark, and needs no restoring.
        """
        changes, base = self.subtract_copy(returned), self.round.base
        return {name: moved(base[name], change) for name, change in changes.items()}


def _is_matrix(tensor: Array) -> bool:
    """Whether it holds learnt weights, and is no bias, counter or mask of infinities."""
    return is_float(tensor.dtype) and tensor.ndim > 1 and bool(np.isfinite(tensor).all())
