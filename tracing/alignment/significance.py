"""Tell a disguise from the few wrong matches that damaged weights always cause."""

from tracing.alignment.orders import Order

CLEAR_FIT = 0.25  # twice what networks that were trained apart can reach
_LEAST_GAIN = 0.02  # even an exact copy may have a few channels that are each other's twins


def is_permuted(order: Order, fit: float) -> bool:
    """Whether a match that explains the share `fit` of the variance owes much of it to `order`."""
    return fit >= CLEAR_FIT and is_real_gain(fit * order.share_reordered, fit)


def is_real_gain(gain: float, fit: float) -> bool:
    """Whether undoing a disguise explained more variance than fitting the noise could have."""
    return gain > max(_LEAST_GAIN, (1 - fit) / 5)
