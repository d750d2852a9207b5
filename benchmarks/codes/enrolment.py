"""Enrolling a roster, at each size ten times the last."""

import tempfile
from functools import partial

import tracing
from benchmarks.harness import Experiment, Plot, Settings, Table, main, time_calls


def enrol(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tracing.Registry.create(folder).enroll_many(f"client {number}" for number in range(count))


def measure(counts: list[int]) -> list[dict[str, object]]:
    timings = time_calls({str(count): partial(enrol, count) for count in counts}, repeats=3)
    seconds = [timing.wall_min for timing in timings.values()]
    return [
        {"recipients": count, "seconds": now, "times the last": before and now / before}
        for count, now, before in zip(counts, seconds, [None, *seconds], strict=False)
    ]


def cells(settings: Settings) -> dict[str, partial[list[dict[str, object]]]]:
    return {"rosters": partial(measure, [10**3, 10**4, 10**5, 10**6])}


EXPERIMENT = Experiment(
    "Enrolment", cells, [Table(plot=Plot(x="recipients", y="seconds", log="xy"))]
)

if __name__ == "__main__":
    main(EXPERIMENT)
