"""Time and peak memory of the command line on sharded bf16 checkpoints of 400 MB and 4 GB.

The checkpoints have Llama's shapes and random weights. They need about 9 GB in the temporary
folder. The baseline loads and saves each shard with `safetensors.torch`, and syncs it as `issue`
does. The commands' times are whole. The baseline's is given with and without its start-up.
"""

import itertools
import json
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from ml_dtypes import bfloat16
from scipy.special import ndtri

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.processes import watched_python
from tracing.formats import write_model
from tracing.models import DescribedModel, TensorSpec
from zkcred.arrays import Array
from zkcred.outputs import sync

_WIDTH, _INNER, _VOCABULARY = 2048, 5120, 8192
_TENSORS_PER_SHARD = 45  # five layers, or about 500 MB
LAYERS = {"400 MB": 4, "4 GB": 43}
_MEMORY_LIMIT_MB = 500 + 4 * _VOCABULARY * _WIDTH * 4 / 1e6

_LOAD_AND_SAVE = """
import json, pathlib, sys, time
from safetensors.torch import load_file, save_file
from zkcred.outputs import staged
wall, cpu = time.perf_counter(), time.process_time()
with staged(sys.argv[2]) as draft:
    draft.mkdir()
    for shard in sorted(pathlib.Path(sys.argv[1]).glob("*.safetensors")):
        save_file(load_file(shard), draft / shard.name)
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
"""


def _shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {
        **{f"self_attn.{part}_proj": (_WIDTH, _WIDTH) for part in "qkvo"},
        **{f"mlp.{part}_proj": (_INNER, _WIDTH) for part in ("gate", "up")},
        "mlp.down_proj": (_WIDTH, _INNER),
        **{f"{part}_layernorm": (_WIDTH,) for part in ("input", "post_attention")},
    }
    return {"model.embed_tokens.weight": (_VOCABULARY, _WIDTH)} | {
        f"model.layers.{index}.{name}.weight": shape
        for index, (name, shape) in itertools.product(range(layers), layer.items())
    }


def make_checkpoint(folder: Path, layers: int) -> None:
    rng = np.random.default_rng(0)
    quantiles = (0.02 * ndtri((np.arange(1 << 16) + 0.5) / (1 << 16))).astype(bfloat16)
    specs = {name: TensorSpec(quantiles.dtype, shape) for name, shape in _shapes(layers).items()}

    def draw(name: str) -> Array:
        return quantiles[rng.integers(1 << 16, size=specs[name].shape, dtype=np.uint16)]

    folder.mkdir()
    count = -(-len(specs) // _TENSORS_PER_SHARD)
    places = {
        name: f"model-{index // _TENSORS_PER_SHARD + 1:05}-of-{count:05}.safetensors"
        for index, name in enumerate(specs)
    }
    for shard, names in itertools.groupby(places, places.__getitem__):
        part = DescribedModel({name: specs[name] for name in names}, draw)
        write_model(part, None, folder / shard)
        sync(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _measure(size: str, repeats: int) -> list[Row]:
    zkcred = partial(watched_python, "-m", "zkcred_cli")
    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    names = [f"recipient-{index}" for index in range(repeats)]
    with TemporaryDirectory() as scratch:
        base, registry, copy = (Path(scratch, name) for name in ("base", "registry", "copy"))
        make_checkpoint(base, LAYERS[size])
        for _ in names:
            cost, times = watched_python("-c", _LOAD_AND_SAVE, base, copy)
            wall, cpu = json.loads(times)
            runs["load and save"].append(cost | {"wall s": wall, "CPU s": cpu})
            runs["load and save, with start-up"].append(cost)
            shutil.rmtree(copy)
        zkcred("init", registry)
        zkcred("enroll", registry, *(f"--name={name}" for name in names))
        runs["release"] = [zkcred("release", registry, base, "--name=v1")[0]]
        shutil.rmtree(base)
        for name in names:
            runs["issue"].append(zkcred("issue", registry, "v1", "--to", name, "-o", copy)[0])
            cost, finding = zkcred("trace", registry, copy, "--json")
            if [entry["name"] for entry in json.loads(finding)["accused"]] != [name]:
                raise RuntimeError(f"the copy of {name} was not traced to its owner: {finding}")
            runs["trace"].append(cost)
            shutil.rmtree(copy)
    return [
        {"size": size, "step": step}
        | {clock: min(cost[clock] for cost in costs) for clock in ("wall s", "CPU s")}
        | {"peak MB": max(cost["peak MB"] for cost in costs)}
        for step, costs in runs.items()
    ]


def _compared(rows: list[Row]) -> list[Row]:
    wall = {(row["size"], row["step"]): row["wall s"] for row in rows}
    return [
        {
            **row,
            "over load and save": row["wall s"] / wall[row["size"], "load and save"],
            "over 400 MB": row["wall s"] / wall.get(("400 MB", row["step"]), np.nan),
        }
        for row in rows
    ]


def _cells(settings: Settings) -> dict[str, Cell]:
    return {size: partial(_measure, size, settings.pick(2, 5)) for size in LAYERS}


EXPERIMENT = Experiment(
    "Streaming a sharded bf16 checkpoint",
    _cells,
    [
        Table(
            rows=_compared,
            note="Least time and highest peak of the runs. 500 MB plus four times the largest "
            f"tensor in float32 is {_MEMORY_LIMIT_MB:.0f} MB.",
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
