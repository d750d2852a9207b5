"""What sealing costs: time and memory at 400 MB and 4 GB, GPT-2's perplexity, and public evidence.

The checkpoints are those of `streaming`, and need about 20 GB in the temporary folder.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support.processes import watched_python
from benchmarks.support.sealed_copies import sealed_handout
from benchmarks.weights.spread_cost import having, perplexity
from benchmarks.weights.streaming import LAYERS, make_checkpoint
from zkcred.arrays import Model

_COPY = """
import json, shutil, sys, time
from zkcred.outputs import staged
wall, cpu = time.perf_counter(), time.process_time()
with staged(sys.argv[2]) as draft:
    shutil.copytree(sys.argv[1], draft)
print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]))
"""


def timed(size: str, repeats: int) -> list[Row]:
    """Whole commands, with their start-up. The copy's time is without it, and is synced too."""
    runs: dict[str, list[dict[str, float]]] = defaultdict(list)

    def zkcred(step: str, *arguments: object) -> str:
        cost, output = watched_python("-m", "zkcred_cli", *arguments)
        runs[step].append(cost)
        return output

    with TemporaryDirectory() as scratch:
        names = ("base", "registry", "copy", "request", "package", "evidence")
        base, registry, copy, request, package, evidence = (Path(scratch, each) for each in names)
        key, public = Path(scratch, "alice.key"), Path(scratch, "alice.pub")
        make_checkpoint(base, LAYERS[size])
        zkcred("", "keygen", key.with_suffix(""))
        zkcred("", "init", registry)
        zkcred("", "enroll", registry, public, "--name=bob")
        zkcred("", "release", registry, base, "--name=v1")
        identity = json.loads(zkcred("", "status", registry, "--json"))["registry"]
        asked = "--registry", identity, "--release=v1"
        zkcred("request", "request", "--key", key, *asked, "-o", request)
        for _ in range(repeats):
            cost, times = watched_python("-c", _COPY, base, copy)
            runs["file copy"].append(
                cost | dict(zip(("wall s", "CPU s"), json.loads(times), strict=True))
            )
            shutil.rmtree(copy)
            zkcred("plain issue", "issue", registry, "v1", "--to=bob", "-o", copy)
            shutil.rmtree(copy)
            zkcred("seal", "issue", registry, "v1", "--request", request, "-o", package)
            zkcred("unseal", "unseal", package, "--key", key, "--request", request, "-o", copy)
            package.unlink()
            if size == "400 MB" and not evidence.exists():
                case = json.loads(zkcred("trace", "trace", registry, copy, "--json"))["case"]
                zkcred("", "evidence", registry, case, "--public", "-o", evidence)
                zkcred("judge", "judge", evidence, "--recipient", public)
                runs["judge"][0]["bytes"] = evidence.stat().st_size
            shutil.rmtree(copy)
    return [
        {"size": size, "step": step}
        | {column: min(run[column] for run in costs) for column in costs[0]}
        for step, costs in runs.items()
        if step
    ]


def sealed(base: Model) -> Model:
    with sealed_handout(base) as out:
        return {name: array.copy() for name, array in out.opened("alice").items()}


def cells(settings: Settings) -> Mapping[str, Cell]:
    times = {size: partial(timed, size, settings.pick(1, 5)) for size in LAYERS}
    return times | {
        "GPT-2": partial(perplexity, settings.pick(16, 128), settings.pick(3, 10), sealed)
    }


EXPERIMENT = Experiment(
    "What a seal costs",
    cells,
    [
        Table("Commands on a sharded bf16 checkpoint", partial(having, "step")),
        Table("GPT-2's perplexity", partial(having, "change, %")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
