"""Issue a real LoRA adapter, and trace it as an adapter and merged into its parent."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import fine_tunes, llama_cpp
from benchmarks.support.exports import to_gguf
from benchmarks.support.handouts import RECIPIENTS, handout, summarised
from tracing import attacks, open_model
from tracing.formats import write_model
from zkcred.arrays import Model

_HEADS = 9


def as_folder(adapter: Model, path: Path) -> Path:
    """With the trained adapter's configuration, so that PEFT loads it."""
    path.mkdir()
    shutil.copy(fine_tunes.trained_adapter() / "adapter_config.json", path)
    write_model(adapter, None, path / "adapter_model.safetensors")
    return path


def measure(key: int) -> list[Row]:
    tuned, owner, three = fine_tunes.fine_tune("merged LoRA"), RECIPIENTS[:1], RECIPIENTS[:3]
    with open_model(fine_tunes.trained_adapter()) as base, handout(base, tuned.parent) as out:
        out.release.save(owner[0], out.scratch / "issued")
        copy = dict(open_model(out.scratch / "issued"))
        merged = fine_tunes.merged(out.scratch / "issued")
        floats = to_gguf(merged, out.scratch / "f16.gguf", "llama", "F16", _HEADS)
        quantised = llama_cpp.quantise(floats, out.scratch / "q4.gguf")
        average = attacks.average([out.copy(name) for name in three])
        merged_average = fine_tunes.merged(as_folder(average, out.scratch / "average"))
        leaks = {
            "as issued": (copy, owner),
            "change of basis": (attacks.rebased(copy, key), owner),
            "half the rank": (attacks.rank_cut(copy), owner),
            "merged by PEFT": (merged, owner),
            "merged, then Q4_K_M": (open_model(quantised, suspect=True), owner),
            "merged, then Q4_0": (fine_tunes.q4_0(merged), owner),
            "average of three": (average, three),
            "average of three, merged": (merged_average, three),
        }
        rows = [{"leak": name} | out.trace(*leak) for name, leak in leaks.items()]
        exact = out.release.carrier("spread").merged
        unmarked = fine_tunes.FineTune(exact(base, tuned.parent), tuned.parent, tuned.runs_as)
        cost = {
            "the mark": unmarked.divergence(exact(copy, tuned.parent)),
            "dropping the adapter": unmarked.divergence(tuned.parent),
        }
    return [*rows, cost]


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {f"key {key}": partial(measure, key) for key in range(settings.pick(1, 10))}


EXPERIMENT = Experiment(
    "LoRA adapters",
    cells,
    [
        Table("Who is named", lambda rows: summarised([r for r in rows if "leak" in r], "leak")),
        Table("KL divergence, in nats a token", lambda rows: [r for r in rows if "leak" not in r]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
