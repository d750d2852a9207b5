"""Share labelled samples among stations, evenly or with a Dirichlet skew."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from zkcred.errors import MalformedInput


def dirichlet_partition(
    labels: ArrayLike, stations: int, concentration: float, seed: int
) -> list[NDArray[np.intp]]:
    """Each station's sample indices, in random order. No station is left empty.

    Each class is divided in proportions drawn from Dirichlet(concentration). At 0.1 a station
    sees few classes, at 2 it sees most, and at infinity all stations are alike.
    """
    labels = np.asarray(labels)
    if labels.ndim != 1 or not 1 <= stations <= len(labels):
        raise MalformedInput(
            f"cannot share labels of shape {labels.shape} among {stations} stations; "
            "give one label for each sample, and at least one sample for each station"
        )
    if not concentration > 0:
        raise MalformedInput(f"the concentration must be positive, not {concentration}")
    random = np.random.default_rng(seed)
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        if math.isinf(concentration):
            shares = np.full(stations, 1 / stations)
        else:
            shares = random.dirichlet(np.full(stations, concentration))
        # A random offset, so that rounding favours no station.
        places = (np.arange(len(members)) + random.random()) / len(members)
        owners[members] = np.searchsorted(np.cumsum(shares)[:-1], places)
    for empty in np.flatnonzero(np.bincount(owners, minlength=stations) == 0):
        owners[np.argmax(owners == np.bincount(owners).argmax())] = empty
    return [random.permutation(np.flatnonzero(owners == station)) for station in range(stations)]
