"""Read the mark from a gradient: how the weights would have to move to give a suspect's outputs.

A mark d moves the outputs by about J d, where J is the base's Jacobian. So J^T r, for the outputs'
residuals r, leans towards d. spec/outputs.md has the details.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tracing.carriers.interface import Context, Coverage, Readout
from tracing.carriers.spread.chunks import chunks
from tracing.carriers.spread.parts import LAST_BAND, PartSums
from tracing.carriers.spread.sites import Floats, Site
from zkcred.errors import MalformedInput

# Each site is divided by this power of its mean square, or a few would drown the rest.
_LEVELLING = 1 / 3


def read_gradient(
    context: Context,
    sites: Sequence[Site],
    gradient_of: Callable[[Site], Floats | None],
    coverage: Coverage,
    *,
    related: bool,
    levelled: bool,
) -> Readout:
    """The values have no scale of their own. A site without a finite gradient is left out.

    It should be `levelled` for exact numbers, but not where each answer is mostly chance.
    """
    sums = PartSums(context.key, context.length, sites, bands=1)
    is_read = is_spoilt = False
    for site in sites:
        gradient = gradient_of(site)
        if gradient is None:
            continue
        evidence = gradient.reshape(site.shape) * site.rows[:, None]
        evidence *= site.columns
        power = np.einsum("ij,ij->i", evidence, evidence).sum(dtype=np.float64) / site.size
        is_spoilt |= not np.isfinite(power)
        if not 0 < power < np.inf:
            continue
        is_read = True
        if levelled:
            evidence *= np.float32(power**-_LEVELLING)
        found = np.zeros((2, context.length))
        for rows in chunks(site.shape):
            start, part = site.start + rows.start * site.shape[1], evidence[rows]
            sums.whole.pattern.correlate((start, part, np.ones_like(part)), found)
        sums.add(site, LAST_BAND, found)
    if is_spoilt and not is_read:  # finding no mark would say nothing
        raise MalformedInput(
            "the base's gradient is not finite, so nothing was traced or charged; leave out any "
            "input that holds NaN, or for which the module gives NaN"
        )
    return sums.readout(coverage, None, related, None)
