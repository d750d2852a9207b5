"""Issuing and tracing one copy, against a safetensors.torch load and save.

On the disk, the baseline syncs as issuing does. In memory, the files lie in /dev/shm, and it does
not sync, so that no wait for a disk hides the work.
"""

import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support import pretrained
from benchmarks.support.handouts import RECIPIENTS, handout
from tracing.formats import open_model, write_model
from zkcred.arrays import Model
from zkcred.outputs import staged

_MEMORY = Path("/dev/shm")


def synthetic(count: int, shape: tuple[int, int], dtype: type) -> Model:
    generator = np.random.default_rng(0)
    return {
        f"layer.{index}": (generator.standard_normal(shape, np.float32) / 50).astype(dtype)
        for index in range(count)
    }


def from_hub(repository: str) -> Model:
    return open_model(pretrained.download(repository))


MODELS: dict[str, Callable[[], Model]] = {
    "ResNet-50": partial(from_hub, "microsoft/resnet-50"),
    "DistilBERT": partial(from_hub, "distilbert/distilbert-base-uncased"),
    "SmolLM2-135M, bf16": partial(from_hub, "HuggingFaceTB/SmolLM2-135M"),
    "ViT-B/16": partial(from_hub, pretrained.VIT),
    "DINOv2-small": partial(from_hub, "facebook/dinov2-small"),
    "FLAN-T5-small": partial(from_hub, "google/flan-t5-small"),
    "one tensor, 8192 x 8192": partial(synthetic, 1, (8192, 8192), np.float32),
    "4,000 tensors, 32 x 32": partial(synthetic, 4000, (32, 32), np.float32),
}


def measure(name: str, in_memory: bool, repeats: int) -> list[Row]:
    with handout(MODELS[name](), within=_MEMORY if in_memory else None) as out:
        base, leak = out.scratch / "base.safetensors", out.scratch / "leak.safetensors"
        write_model(out.release.base, None, base)
        out.release.save(RECIPIENTS[0], leak)
        turns, outputs = itertools.count(1), list[Path]()

        def output() -> Path:
            outputs.append(out.scratch / f"{next(turns)}.safetensors")
            return outputs[-1]

        def load_and_save() -> None:
            with nullcontext(output()) if in_memory else staged(output()) as draft:
                save_file(load_file(base), draft)

        def trace() -> None:
            with open_model(leak, suspect=True) as suspect:
                # A new budget makes a new question, which is not answered from the log.
                finding = out.registry.trace(suspect, budget=f"{1000 - next(turns)}e-9")
            if [entry.name for entry in finding.accused] != RECIPIENTS[:1]:
                raise RuntimeError(f"the copy was not traced: {finding}")

        def tidy() -> None:
            while outputs:
                outputs.pop().unlink()

        calls = {
            "baseline": load_and_save,
            "issue": lambda: out.release.save(RECIPIENTS[1], output()),
            "issue as arrays": lambda: out.release.issue(RECIPIENTS[1]),
            "trace": trace,
            "tidy": tidy,
        }
        timings = time_calls(calls, repeats)
        baseline = timings["baseline"]
        row: Row = {"model": name, "files": "in memory" if in_memory else "on the disk"}
        row["MB"] = round(base.stat().st_size / 1e6)
        row["load and save, ms"] = 1e3 * baseline.wall_median
        row["load and save, CPU ms"] = 1e3 * baseline.cpu_min
        for step in ("issue", "issue as arrays", "trace"):
            row[f"{step}, ms"] = 1e3 * timings[step].wall_median
            row[f"{step}, ratio"] = timings[step].wall_median / baseline.wall_median
            row[f"{step}, CPU ms"] = 1e3 * timings[step].cpu_min
        return [row]


def cells(settings: Settings) -> Mapping[str, Cell]:
    places = {"disk": False} | ({"memory": True} if _MEMORY.is_dir() else {})
    return {
        f"{name}, {place}": partial(measure, name, in_memory, settings.pick(7, 31))
        for place, in_memory in places.items()
        for name in MODELS
    }


EXPERIMENT = Experiment(
    "Speed of the spread carrier",
    cells,
    [Table(note="Median wall time in a warm process. A trace scores 1,000 rows.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
