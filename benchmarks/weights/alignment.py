"""Time alignment beside a plain trace, and on thousands of tensors of one shape."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support import symmetries
from benchmarks.weights.leaks import RECIPIENTS, SUBJECTS, issued, saved
from tracing import attacks, open_model
from tracing.alignment import align
from zkcred.arrays import Model


def _align_and_fetch(base: Model, suspect: Model, names: list[str]) -> None:
    aligned = align(base, suspect, names)
    if aligned is None or len(aligned) < len(names):
        raise AssertionError("some tensors were not aligned")
    for name in aligned:
        aligned[name]


def beside_a_trace(model: str, repeats: int) -> list[Row]:
    subject, rng = SUBJECTS[model], np.random.default_rng(0)
    with issued(subject.weights()) as release:
        # A question that was asked before is not scored again, so each trace gets a new copy.
        plain, permuted = [], []
        for name in RECIPIENTS[: repeats + 1]:
            copy = release.copy(name)
            disguised = symmetries.rename(symmetries.permute(copy, subject.groups(copy), rng), rng)
            plain.append(saved(copy, release.folder / f"{name}.safetensors"))
            permuted.append(saved(disguised, release.folder / f"{name} permuted.safetensors"))
        base = release.registry.get_release("v1").base
        marked = [name for name in base if not np.array_equal(base[name], copy[name])]

        def aligning(path: Path) -> None:
            with open_model(path, suspect=True) as suspect:
                _align_and_fetch(base, suspect, marked)

        def tracing(paths: list[Path]) -> None:
            if len(release.trace(paths.pop())["named"]) != 1:
                raise AssertionError("a copy was not traced to one recipient")

        timings = time_calls(
            {
                "trace, plain": partial(tracing, plain[:]),
                "align, plain": partial(aligning, plain[0]),
                "align, permuted": partial(aligning, permuted[0]),
                "trace, permuted": partial(tracing, permuted[:]),
            },
            repeats,
        )
    return [
        {
            "model": model,
            "step": step,
            "CPU ms": 1e3 * timing.cpu_min,
            "wall ms": 1e3 * timing.wall_min,
            "plain traces": timing.cpu_min / timings["trace, plain"].cpu_min,
        }
        for step, timing in timings.items()
    ]


def many_tensors(count: int) -> list[Row]:
    rng = np.random.default_rng(0)
    base = {f"layer{i}": rng.standard_normal((64, 64), np.float32) for i in range(count)}
    copy = dict(attacks.noisy(base, 0.02))
    apart = {name: rng.permutation(rng.permutation(copy[name]), axis=1) for name in copy}
    suspects = {
        "plain": copy,
        "renamed": symmetries.rename(copy, rng),
        "one permutation": dict(attacks.shuffled(copy)),
        "each permuted apart": symmetries.rename(apart, rng),
        "unrelated": {name: rng.standard_normal((64, 64), np.float32) for name in base},
    }
    calls = {form: partial(_align_and_fetch, base, suspects[form], list(base)) for form in suspects}
    timings = time_calls(calls, repeats=1, warmups=0)
    return [{"tensors": count, **{form: 1e3 * timings[form].cpu_min for form in timings}}]


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {
        "ResNet-18": partial(beside_a_trace, "ResNet-18", repeats=7),
        "GPT-2": partial(beside_a_trace, "GPT-2", repeats=2),
        **{f"{count} tensors": partial(many_tensors, count) for count in (200, 2000)},
    }


EXPERIMENT = Experiment(
    "Alignment",
    cells,
    [
        Table(
            "Beside a plain trace",
            lambda rows: [row for row in rows if "step" in row],
            note="From files, in one process. Aligning includes putting every tensor in order.",
        ),
        Table("Matrices of 64 x 64, CPU ms", lambda rows: [r for r in rows if "tensors" in r]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
