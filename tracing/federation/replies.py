"""What a client sends back, when that is not simply its trained copy."""

from dataclasses import dataclass, field

import numpy as np

from tracing.federation.noise import clipped_groups
from tracing.federation.tensors import change_from, checked
from zkcred.arrays import Array, ModelLike, as_model


@dataclass(frozen=True)
class Reply:
    """Tensors that a client returned, and how to take them.

    `difference`: they are the trained model less the copy, however coarsely they were rounded.
    `quantised`: they are a whole model that was rounded, perhaps so far that its mark is gone.
    `round`: they come from the copy of that round, and not of the current one.
    """

    tensors: ModelLike = field(repr=False)
    difference: bool = field(default=False, kw_only=True)
    quantised: bool = field(default=False, kw_only=True)
    round: int | None = field(default=None, kw_only=True)


def as_reply(returned: "ModelLike | Reply") -> Reply:
    return returned if isinstance(returned, Reply) else Reply(returned)


def update_of(
    trained: ModelLike, copy: ModelLike, *, clip_norm: float | None = None
) -> dict[str, Array]:
    """What a client adds to a secure sum: trained - copy, for every tensor, without the mark.

    A tensor that `trained` omits is unchanged. Certified rounds need their `clip_norm`.
    """
    sent = as_model(copy)
    tensors = dict(checked(trained, sent, "the trained model"))
    update = {name: change_from(sent[name], tensors.get(name, sent[name])) for name in sent}
    if clip_norm is None:
        return update
    clipped = {name: np.zeros_like(change) for name, change in update.items()}
    for group in clipped_groups(sent, clip_norm):
        clipped |= group.clipped(update, group.norm(update), group.limit([]))
    return clipped
