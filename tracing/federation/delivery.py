"""One client's copy of one round, and the way to take its mark out of what comes back."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tracing.carriers.interface import Row
from tracing.carriers.rounds.carrier import Round
from tracing.federation.replies import Reply, as_reply
from tracing.federation.resemblance import Resemblance, objection, objection_to_difference
from tracing.federation.tensors import change_from, checked, moved, widened
from tracing.models import is_float
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput

_LONGEST = 1e30  # a change's squared norm; beyond it, sums over clients could overflow float32


@dataclass(frozen=True)
class Delivery:
    """It holds no copy, but makes it again, so a round of any size costs one model of memory."""

    client: str
    round: Round
    row: Row = field(repr=False)
    pattern: bytes | None = field(default=None, repr=False)  # its key, in a certified round
    unsent: frozenset[str] = frozenset()  # the base's tensors that the client did not get
    refuse_washed_out: bool = False

    def subtract_copy(self, returned: ModelLike | Reply) -> dict[str, Array]:
        """Subtract the copy from the tensors returned, or refuse what was not trained from it."""
        reply, base = as_reply(returned), self.round.base
        if reply.round not in (None, self.round.number):
            raise MalformedInput(
                f"the model of {self.client!r} comes from round {reply.round}; "
                "restore it with the Delivery of that round"
            )
        sent, model = self.round.mark(self.row, self.pattern).model, as_model(reply.tensors)
        marked = self.round.marked_names - self.unsent
        judged = marked & model.keys()
        if not judged:  # such as a head alone, which can be a difference too
            judged = {name for name in base if name not in self.unsent and is_matrix(base[name])}
        changes, parts = {}, {}
        for name, tensor in checked(model, base, f"the model of {self.client!r}"):
            copy = widened(sent[name] if name in marked else base[name])
            change = _finite(tensor, copy) if reply.difference else change_from(copy, tensor)
            if is_float(base[name].dtype) and not np.vdot(change, change) < _LONGEST:
                raise MalformedInput(
                    f"{name!r} holds huge values in the model of {self.client!r}; leave it out"
                )
            if name in judged:
                mark = copy - widened(base[name])
                parts[name] = Resemblance.measure(copy, mark, change)
                if reply.quantised and not reply.difference:
                    # What rounding took of the mark would otherwise enter the base, negated.
                    # The client can steer this share. Unlimited, it would amplify the mark until
                    # the client could read it from its next copy, and subtract it.
                    change += min(max(1 - parts[name].mark_kept, 0), 1) * mark
            changes[name] = change
        self._judge(reply, parts, model)
        return changes

    def restore(self, returned: ModelLike | Reply) -> Model:
        """What the client would have returned had it been sent the base: base + (returned - sent).

        It refuses what `fold` would.
        """
        changes, base = self.subtract_copy(returned), self.round.base
        return {name: moved(base[name], change) for name, change in changes.items()}

    def _judge(self, reply: Reply, parts: Mapping[str, Resemblance], model: Model) -> None:
        whose, number = f"the model of {self.client!r}", self.round.number
        whole = Resemblance.total(parts.values())
        if reply.difference:
            cause = objection_to_difference(whole)
        elif reply.quantised:
            cause = objection({k: part.without_mark() for k, part in parts.items()}, model, number)
        else:
            cause = objection(parts, model, number)
        if cause:
            raise MalformedInput(f"{whose} {cause}")
        if whole.washed_out and not reply.quantised:
            message = (
                f"training has washed the mark of round {number} out of {whose}, so a leak of it "
                "may name nobody; use fewer local steps, a lower learning rate or a higher strength"
            )
            if self.refuse_washed_out:
                raise MalformedInput(message)
            logging.getLogger("zkcred").warning("%s", message)


def is_matrix(tensor: Array) -> bool:
    """Whether it holds learnt weights, and is no bias, counter or mask of infinities."""
    return is_float(tensor.dtype) and tensor.ndim > 1 and bool(np.isfinite(tensor).all())


def _finite(difference: Array, like: Array) -> Array:
    """A mask's own infinities pass `checked`, and are no change."""
    return np.where(np.isfinite(difference), difference, 0).astype(like.dtype)
