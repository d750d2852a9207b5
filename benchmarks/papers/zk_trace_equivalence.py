"""ZK-Trace's paired test of whether marks change the shared model's accuracy."""

from collections.abc import Iterator

from benchmarks.harness import Cell, Experiment, Plot, Row, Settings, Table, interval, main
from benchmarks.harness.measures import grouped
from benchmarks.support.contenders import IDENTITY_NOTE, Ours, Paper
from benchmarks.support.marked_runs import MarkedServer, scratch_registry
from benchmarks.support.study import CIFAR, CLIENTS, GNSS, SCALE_NOTE, Method, Study, cells_of

MARGINS = {GNSS: 1.0, CIFAR: 0.5}  # the paper's, in points
REPORTED = {GNSS: "-0.04 [-0.59, 0.51]", CIFAR: "0.24 [-0.02, 0.50]"}  # its Table XVII


def measure(study: Study) -> Iterator[Row]:
    plain, paper, ours = Method(study), Paper(study), Ours(study)
    rounds = MarkedServer(study.enter_context(scratch_registry()), study.pretrained, CLIENTS)
    for server in (plain, paper, ours, rounds):
        study.run(server)
    unmarked = study.accuracy(plain.state)
    for label, state in {
        paper.label: paper.state,
        "our default identity marks": ours.state,
        "our default marks on every round's copies": rounds.federation.base,
    }.items():
        yield {"method": label, "unmarked": unmarked, "change": study.accuracy(state) - unmarked}


def equivalence(rows: list[Row]) -> Iterator[Row]:
    for group, runs in grouped(rows, "data", "method"):
        change, margin = interval((run["change"] for run in runs), 0.9), MARGINS[group["data"]]
        yield group | {
            "seeds": len(runs),
            "unmarked": interval(run["unmarked"] for run in runs).mean,
            "change here": change.mean,
            "90% interval": f"[{change.low:.2f}, {change.high:.2f}]",
            "margin": margin,
            "equivalent": -margin < change.low and change.high < margin,
            "the paper reports": REPORTED[group["data"]]
            if group["method"] == Paper.label
            else None,
        }


def cells(settings: Settings) -> dict[str, Cell]:
    return cells_of({"paired": measure}, settings, 5)


EXPERIMENT = Experiment(
    "ZK-Trace: equivalence of the shared model",
    cells,
    [
        Table(
            "Accuracy with marks, less accuracy without, in points",
            equivalence,
            Plot("data", "change here", by="method"),
            "Paired runs share their start and their batches. A 90% interval within the margin "
            f"passes two one-sided tests at 5%. {SCALE_NOTE} {IDENTITY_NOTE}",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
