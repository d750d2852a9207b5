"""A base, its carrier and its code, without a registry around them."""

from fractions import Fraction
from functools import cache

import ml_dtypes  # noqa: F401  (lets the tests name bfloat16)
import numpy as np

from tests.seeds import shifted_key
from tracing.carriers.interface import Context
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.fitting import fit
from tracing.certificates.accusation import accuse
from tracing.codes import Code
from tracing.derivation import derive
from tracing.planner import plan_scheme

STEM, OUTPUT = "stem.weight", "head.weight"
INNER = ("block.0.weight", "block.1.weight", "block.2.weight")


def network(seed=0, width=256):
    """A stem, two kernels, a matrix and an output layer, whose channels differ in scale."""
    rng = np.random.default_rng(seed)
    shapes = {
        STEM: (32, 3, 3, 3),
        INNER[0]: (96, 32, 3, 3),
        INNER[1]: (width, 96, 3, 3),
        INNER[2]: (width + 64, width),
        OUTPUT: (10, width + 64),
    }
    model = {}
    for name, shape in shapes.items():
        scales = np.exp(rng.normal(-3, 0.4, shape[:1] + (1,) * (len(shape) - 1)))
        model[name] = (rng.normal(size=shape) * scales).astype(np.float32)
        model[name.replace("weight", "bias")] = rng.normal(size=shape[0]).astype(np.float32)
    return model | {"steps": np.array(7)}


def changed(model, change, names=INNER):
    return dict(model) | {name: change(np.array(model[name])) for name in names}


class Subject:
    def __init__(self, base, seed=0, scheme=None, **options):
        key = derive(shifted_key(bytes(32)), seed)
        self.base, self.key = base, key
        self.code = Code(scheme or plan_scheme(1000), derive(key, "code"))
        length = self.code.scheme.length
        self.fitted = fit(base, key, length, **options)
        self.carrier = SpreadCarrier(Context(base, key, length, self.fitted))
        self.marked = {name for site in self.carrier.sites for name in site.names}

    def embed(self, slot=0):
        return self.carrier.embed(self.base, self.code.row(slot))

    def copy(self, slot=0):
        return dict(self.embed(slot).model)

    def signs(self, slot=0):
        return 2.0 * self.code.row(slot) - 1

    def named(self, suspect):
        """The slots that are certified, on either tail, out of 1,000."""
        values, budget = self.carrier.read(suspect).values, Fraction(1, 10**6)
        hits = accuse(values, self.code, np.arange(1000), capacity=1000, budget=budget).hits
        return sorted(hit.slot for hit in hits)


@cache
def standard():
    return Subject(network())
