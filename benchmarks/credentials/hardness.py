"""The credential's security, term by term. Needs: pip install cryptographic-estimators"""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from math import comb, log2

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from zkcred.parameters import PARAMETER_SETS, Parameters

QUERY_BITS = 64
ATTACKS = "Prange", "Stern", "BJMM", "MayOzerov", "BothMay"


def decoding(parameters: Parameters, attack: str) -> list[Row]:
    """Bit operations of one information-set decoder, with memory free and unbounded."""
    estimators = import_module("cryptographic_estimators.SDEstimator")
    problem = estimators.SDProblem(parameters.samples, parameters.dimension, parameters.weight)
    algorithm = getattr(estimators, attack)(problem)
    time, memory = algorithm.time_complexity(), algorithm.memory_complexity()
    row = {"log2 bit operations": f"{time:.1f}", "log2 memory bits": f"{memory:.1f}"}
    return [{"category": parameters.category, "attack": attack, **row}]


def terms(parameters: Parameters) -> list[Row]:
    p = parameters
    grinding, seed, digest = p.rounds * log2(3 / 2), 8 * p.seed_bytes, 8 * p.hash_bytes
    capacity = 1600 - 8 * p.rate_bytes
    figures = {
        "grinding": (grinding, log2(2**QUERY_BITS + 1) - grinding),
        "seed search": (seed, QUERY_BITS - seed),
        "collisions": (digest / 2, 2 * QUERY_BITS - digest),
        "sponge capacity": (capacity / 2, 2 * QUERY_BITS - capacity),
        "secret seed": (digest, QUERY_BITS - digest),
    }
    rows: list[Row] = [
        {"term": term, "log2 work": f"{work:.1f}", "log2 chance at 2^64 queries": f"{chance:.1f}"}
        for term, (work, chance) in figures.items()
    ]
    others = comb(p.samples, p.weight) / 2 ** (p.samples - p.dimension)
    rows.append({"term": "other witnesses", "expected number": f"{others:.2g}"})
    return [{"category": p.category, **row} for row in rows]


def cells(settings: Settings) -> Mapping[str, Cell]:
    found: dict[str, Cell] = {}
    for category, parameters in PARAMETER_SETS.items():
        found[f"terms-{category}"] = partial(terms, parameters)
        for attack in ATTACKS:
            found[f"{attack}-{category}"] = partial(decoding, parameters, attack)
    return found


EXPERIMENT = Experiment(
    "Hardness of forging a proof",
    cells,
    [
        Table("Hash terms", lambda rows: [row for row in rows if "term" in row]),
        Table("Witness recovery", lambda rows: [row for row in rows if "attack" in row]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
