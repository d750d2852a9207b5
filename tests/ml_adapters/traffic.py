"""Search recorded traffic for a model's tensors, without the adapters' own detector."""

from tracing.carriers.spread.survey import survey


def tensors_in(traffic, model):
    """The names of the tensors that can carry a mark, and whose bytes occur in any message.

    The others, such as biases and most first and last layers, are the base's in every copy.
    """
    carrying = [name for site in survey(model, 1024) for name in site.names]
    return [name for name in carrying if any(model[name].tobytes() in each for each in traffic)]
