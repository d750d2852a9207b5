"""ZK-Trace's identity marks against load, label skew, participation and median aggregation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, main, mean_by
from benchmarks.harness.measures import grouped
from benchmarks.support.contenders import IDENTITY_NOTE, Ours, OursByLoss, Paper
from benchmarks.support.study import CLIENTS, DATASETS, SCALE_NOTE, SKEW, Study, cells_of
from zkcred.errors import UnsupportedModel

METHODS = (Paper, Ours, OursByLoss)


@dataclass(frozen=True)
class Setting:
    """`reported` is the paper's attribution on each data set: Tables III and XIV, Appendix D-E."""

    reported: tuple[float | None, float | None]
    clients: int = CLIENTS
    skew: float = SKEW
    participation: float = 1
    median: bool = False
    quick: bool = True


SETTINGS = {
    "5 clients": Setting((1, 1), clients=5),
    "10 clients": Setting((0.98, 1)),
    "20 clients": Setting((0.96, 1), clients=20),
    "40 clients": Setting((0.87, 1), clients=40),
    "80 clients": Setting((None, 0.88), clients=80, quick=False),
    "120 clients": Setting((None, 0.61), clients=120, quick=False),
    "Dirichlet 0.5": Setting((0.79, 1), skew=0.5),
    "Dirichlet 0.25": Setting((0.32, 0.91), skew=0.25, quick=False),
    "Dirichlet 0.1": Setting((0.16, 0.51), skew=0.1),
    "half take part": Setting((0.98, 1), participation=0.5, quick=False),
    "30% take part": Setting((0.98, 1), participation=0.3),
    "median": Setting((0.98, 1), median=True),
}


def measure(name: str, study: Study) -> Iterator[Row]:
    setting = SETTINGS[name]
    stations = study.stations(setting.clients, setting.skew)
    for kind in METHODS:
        row: Row = {"setting": name, "method": kind.label}
        try:
            method = kind(study, setting.clients)
            study.run(method, stations, setting.participation, setting.median)
        except UnsupportedModel:  # too many marks for the scales
            yield row
            continue
        attributed, bits = method.identities(method.state)
        yield row | {"attributed": attributed, "bits": bits, "points": study.accuracy(method.state)}


def side_by_side(rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped(rows, "data", "setting"):
        reported = SETTINGS[group["setting"]].reported[DATASETS.index(group["data"])]
        line = group | {"seeds": len(runs) // len(METHODS), "the paper reports": reported}
        for mean in mean_by(runs, "method"):
            text = "{attributed:.2f} ({bits:.2f}; {points:.1f})" if "bits" in mean else "refused"
            line[mean["method"]] = text.format(**mean)
        yield line


def cells(settings: Settings) -> dict[str, Cell]:
    names = [name for name, setting in SETTINGS.items() if settings.pick(setting.quick, True)]
    return cells_of({name: partial(measure, name) for name in names}, settings, 2)


EXPERIMENT = Experiment(
    "ZK-Trace: attribution in the shared model",
    cells,
    [
        Table(
            "Share of clients attributed (share of their bits that are right; accuracy)",
            side_by_side,
            note="Unless a row says otherwise: ten clients, Dirichlet 2, all take part, FedAvg. "
            "Under a strong skew the paper loses the clients that cannot form an episode; here all "
            f"can train. {SCALE_NOTE} {IDENTITY_NOTE}",
        ),
        Table(
            "Both data sets",
            lambda rows: mean_by(rows, "setting", "method"),
            Plot("setting", "attributed", by="method"),
        ),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
