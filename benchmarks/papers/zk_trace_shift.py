"""ZK-Trace's receiver shift: GNSS stations with 3 dB more gain, and SNRs from 5 to 20 dB."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

import numpy as np

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, main
from benchmarks.harness.measures import grouped
from benchmarks.support.contenders import PAPER_NOTE, Contender, Ours, PaperWeights
from benchmarks.support.data import Split
from benchmarks.support.federated import shards, state_of
from benchmarks.support.study import (
    CLIENTS,
    GNSS,
    SCALE_NOTE,
    SKEW,
    Study,
    balanced,
    cells_of,
    counted,
    verdict,
)
from ml_adapters.gnss.samples import spectrograms
from ml_adapters.gnss.simulator import shift_receiver, simulate
from ml_adapters.pytorch.attacks import fine_tune

REPORTED = "attribution 0.98; 100 of 100 traced; isolation falls towards chance"


def measure(kind: type[Contender], study: Study) -> Iterator[Row]:
    snapshots = simulate(study.scale.snapshots, seed=0)
    parts = shards(Split(snapshots.inputs, snapshots.labels), CLIENTS, SKEW, study.seed)
    stations = [
        Split(spectrograms(shift_receiver(part.x, client, CLIENTS, study.seed)), part.y)
        for client, part in enumerate(parts)
    ]
    method = kind(study)
    study.run(method, stations)
    copies = [method.copy(client) for client in range(CLIENTS)]
    for client, (copy, station) in enumerate(zip(copies, stations, strict=True)):
        own = balanced(station, 2000, np.random.default_rng(study.seed))
        adapted = state_of(fine_tune(study.module(copy), own.x, own.y))
        for leak, suspect in (("as issued", copy), ("fine-tuned at its station", adapted)):
            row = {"method": kind.label, "copy": leak, "attribution": method.mark(suspect)}
            yield row | verdict(method.named(suspect), [client])


def outcomes(rows: list[Row]) -> Iterator[Row]:
    for group, leaks in grouped(rows, "method", "copy"):
        reported = group == {"method": PaperWeights.label, "copy": "as issued"}
        yield group | {
            "copies": len(leaks),
            "attribution here": fmean(leak["attribution"] for leak in leaks),
            "isolated here": fmean(leak["traced"] for leak in leaks),
            "framed": counted(leaks, "framed"),
            "the paper reports": REPORTED if reported else None,
        }


def cells(settings: Settings) -> dict[str, Cell]:
    measures = {kind.label: partial(measure, kind) for kind in (PaperWeights, Ours)}
    return cells_of(measures, settings, 2, [GNSS])


EXPERIMENT = Experiment(
    "ZK-Trace: receiver shift",
    cells,
    [
        Table(
            rows=outcomes,
            plot=Plot("copy", "isolated here", by="method"),
            note="The model is pretrained without the shift, and federated with it. Isolated: the "
            f"copy's holder is certified, and nobody else. {SCALE_NOTE} {PAPER_NOTE}",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
