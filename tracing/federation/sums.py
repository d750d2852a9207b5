"""Secure aggregation: from a sum of updates, which is all that the server sees, to their mean."""

from collections.abc import Mapping

import numpy as np

from tracing.federation.aggregators import weight_of
from tracing.federation.delivery import is_matrix
from tracing.federation.noise import NoisyMean, coarse
from tracing.federation.tensors import checked, widened
from zkcred.arrays import Array, Model, ModelLike
from zkcred.errors import MalformedInput


def mean_of_sum(
    total: ModelLike, weights: Mapping[str, float], base: Model, noise: NoisyMean | None
) -> dict[str, Array]:
    """The mean update, with `noise` in a certified round. It refuses a sum of whole models."""
    shares = [weight_of(client, weights) for client in weights]
    if not any(shares):
        raise MalformedInput("a sum needs the weights of the clients that are in it")
    if noise and len(set(shares)) > 1 and any(coarse(share) != share for share in shares):
        raise MalformedInput(
            "in certified rounds, a sum's weights must be equal or have at most 8 significant "
            "bits; use whole numbers from 1 to 256"
        )
    mean = {
        name: np.asarray(np.where(np.isfinite(tensor), tensor, 0) / sum(shares))
        for name, tensor in checked(total, base, "the sum")
    }
    require_update(mean, base, min(filter(None, shares)) / sum(shares))
    if noise is None:
        return mean
    # This also refuses a sum that a peer pushed over the modulus, which would amplify the others.
    if noise.exceeds_norm(mean):
        raise MalformedInput(
            "the sum is longer than clipped updates can add up to; "
            "have each client send update_of(trained, copy, clip_norm=...)"
        )
    return noise.of_mean(mean, max(shares) / sum(shares))


def require_update(mean: Model, base: Model, least_share: float = 1) -> None:
    """Refuse a mean with a whole model in it, which lies along the base as no update does.

    Also refuse one that shrinks the base by over half, since its marks would shrink with it.
    """
    matrices = {name: widened(base[name]) for name in mean if is_matrix(base[name])}
    along = sum(float(np.vdot(matrix, mean[name])) for name, matrix in matrices.items())
    size = sum(float(np.vdot(matrix, matrix)) for matrix in matrices.values())
    length = sum(float(np.vdot(mean[name], mean[name])) for name in matrices)
    if along < -size / 2:
        raise MalformedInput(
            "the sum takes away over half of the base, which no training does; "
            "repeat the round, with other clients if it happens again"
        )
    if along > least_share * size / 2 and along**2 > size * length / 2:
        raise MalformedInput(
            "the sum holds whole models, whose marks would enter the base; "
            "have each client send update_of(trained, copy)"
        )
