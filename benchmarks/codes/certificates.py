"""The certifier, Chernoff's bound and the judge's checker: tightness and time. Completeness too."""

from fractions import Fraction
from functools import partial

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support.continuous_law import continuous_arcsine
from tracing.certificates.accusation import candidate_table
from tracing.certificates.certifier import InnocentScore
from tracing.codes import Code, default_scheme, paper_scheme
from tracing.forecast.completeness import drawn_law, guarantee
from tracing.forecast.simulation import forge
from tracing.judgement.checker import score_tail

LEVEL = 1e-9
# Colluders, length and noise of the two rows in ZK-Trace's Table XI.
PAPER_SETTINGS = [(2, 512, 0.04), (3, 2048, 0.15)]


def certify(length: int) -> list[Row]:
    """At the threshold of the soft decoder's table for a noisy average of eight."""
    rng = np.random.default_rng(0)
    code = Code(default_scheme(length, 8), rng.bytes(32))
    values = forge(code.rows(range(8)), "average", 0, rng) + rng.normal(0, 0.3, length)
    table = candidate_table(values, code, [0], capacity=1, slot=0, decoder="soft", tail="positive")
    law = partial(InnocentScore, table, code.biases, LEVEL)
    score = law().least_certified()
    assert score is not None
    methods = {
        "exact": lambda: law().exact(score),
        "Chernoff": lambda: law().chernoff(score),
        "checker": lambda: score_tail(table, code.biases, score),
    }
    truth = score_tail(table, code.biases, score)
    return [
        {
            "length": length,
            "method": name,
            "ms": 1e3 * timing.cpu_min,
            "times the checker's bound": float(Fraction(float(methods[name]())) / truth),
        }
        for name, timing in time_calls(methods, repeats=3).items()
    ]


def complete(colluders: int, length: int, noise: float) -> list[Row]:
    laws = {
        "arcsine, continuous": continuous_arcsine(colluders),
        "arcsine, as drawn": drawn_law(paper_scheme(length, colluders)),
        "Gauss-Legendre": drawn_law(default_scheme(length, colluders)),
    }
    rows: list[Row] = []
    for name, law in laws.items():
        found = guarantee(law, length, colluders, capacity=10, budget=1e-3, noise=noise)
        setting = f"c={colluders} n={length} q={noise}"
        threshold, miss = f"{found.threshold:.4f}", f"{found.miss:.3e}"
        rows.append({"setting": setting, "biases": name, "threshold": threshold, "miss": miss})
    return rows


def cells(settings: Settings) -> dict[str, Cell]:
    lengths = settings.pick([512, 4096, 32_768], [512, 4096, 32_768, 262_144])
    return {
        **{f"certify n={length}": partial(certify, length) for length in lengths},
        **{f"complete c={row[0]}": partial(complete, *row) for row in PAPER_SETTINGS},
    }


EXPERIMENT = Experiment(
    "Certificates",
    cells,
    [
        Table("Tail bounds", lambda rows: [row for row in rows if "method" in row]),
        Table("Completeness, N = 10, budget 1e-3", lambda rows: [r for r in rows if "miss" in r]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
