"""The other steps that read or write a model, through Python and the command line.

The large model is SmolLM2-135M as a folder, and the small one is its first layer. Python's times
are those of a warm process. The commands' are whole, start-up included.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tracing
import zkcred
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import packers
from benchmarks.support.exports import to_gguf
from benchmarks.weights.features import Clock
from benchmarks.weights.spread_speed import from_hub
from zkcred.outputs import sync_all

_SIZES = {"small": "model.layers.0.", "large": ""}  # how the names of their tensors begin
_HEADS = 9
_PACKERS = {
    "GPTQ": partial(packers.gptq, shuffled=True),
    "AWQ": packers.awq,
    "bitsandbytes NF4": partial(packers.bitsandbytes_4bit, nested=True),
    "MLX": packers.mlx,
}


def _write_base(folder: Path, prefix: str) -> None:
    model = from_hub("HuggingFaceTB/SmolLM2-135M")
    folder.mkdir()
    kept = {name: model[name] for name in model if name.startswith(prefix)}
    tracing.write_model(kept, None, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "llama"}')


def _write_leaks(copy: Path, folder: Path) -> dict[str, Path]:
    """The copy in other forms. As on hubs, only the layers are packed."""
    with tracing.open_model(copy) as model:
        floats = {name: model[name].astype(np.float32) for name in model}
    layers = {name: tensor for name, tensor in floats.items() if ".layers." in name}
    rest = {name: tensor for name, tensor in floats.items() if name not in layers}
    leaks = {form: folder / form.split()[0] for form in (*_PACKERS, "CTranslate2", "GGUF Q8_0")}
    for form, pack in _PACKERS.items():
        tracing.write_model(rest | packers.packed_model(layers, pack), None, leaks[form])
    packers.write_ctranslate2(leaks["CTranslate2"], floats)
    to_gguf(floats, leaks["GGUF Q8_0"], "llama", "Q8_0", _HEADS)
    return {"the folder": copy, **leaks}


def _require_alice(names: list[str]) -> None:
    if names != ["alice"]:
        raise RuntimeError(f"the copy of alice was traced to {names}")


def _in_python(base: Path, reg: Path, leaks: dict[str, Path], folder: Path, clock: Clock) -> None:
    with clock("copy and sync"):
        sync_all(shutil.copytree(base, folder / "plain"))
    with clock("release a folder"):
        tracing.Registry.create(folder / "new").release(tracing.open_model(base), name="v1")
    registry = tracing.Registry.open(reg)
    release = registry.get_release("v1")
    with clock("issue a folder"):
        release.save("bob", folder / "bob")
    for form in ("the folder", "GGUF Q8_0"):
        with clock(f"deliver {form}"):
            release.deliver("alice", leaks[form])
    for form, leak in leaks.items():
        with clock(f"trace {form}"):
            finding = registry.trace(tracing.open_model(leak, suspect=True))
        _require_alice([entry.name for entry in finding.accused])
    key = zkcred.SecretKey.generate().public_key
    with clock("rekey"):
        registry.rekey("bob", key)
    with clock("backup"):
        head = registry.backup(folder / "backup")
    with clock("restore"):
        tracing.Registry.restore(folder / "backup", folder / "restored", head=head)


def _by_commands(base: Path, reg: Path, leaks: dict[str, Path], folder: Path, clock: Clock) -> None:
    def run(step: str, *words: object) -> str:
        with clock(step):
            command = [sys.executable, "-m", "zkcred_cli", *map(str, words)]
            return subprocess.check_output(command, cwd=folder, text=True)

    run("set up", "init", "new")
    run("set up", "keygen", "bob")
    run("release a folder", "release", "new", base, "--name", "v1")
    run("issue a folder", "issue", reg, "v1", "--to", "bob", "-o", "bob")
    for form in ("the folder", "GGUF Q8_0"):
        run(f"deliver {form}", "deliver", reg, "v1", leaks[form], "--to", "alice")
    for form, leak in leaks.items():
        finding = json.loads(run(f"trace {form}", "trace", reg, leak, "--json"))
        _require_alice([entry["name"] for entry in finding["accused"]])
    run("rekey", "rekey", reg, "bob", "bob.pub")
    run("backup", "backup", reg, "-o", "backup")
    run("restore", "restore", "backup", "restored", "--head", run("set up", "head", reg).strip())


def _measure(size: str, repeats: int) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        base, reg, copy = (Path(scratch, name) for name in ("base", "registry", "alice"))
        _write_base(base, _SIZES[size])
        registry = tracing.Registry.create(reg)
        registry.enroll_many(["alice", "bob"])
        registry.release(tracing.open_model(base), name="v1").save("alice", copy)
        leaks = _write_leaks(copy, Path(scratch))
        python, command = Clock(), Clock()
        for job, clock in ((_in_python, python), (_by_commands, command)):
            for _ in range(repeats):
                with TemporaryDirectory(dir=scratch) as folder:
                    job(base, reg, leaks, Path(folder), clock)
    for step, seconds in python.least.items():
        yield {"model": size, "step": step, "Python": seconds, "command": command.least.get(step)}


def _cells(settings: Settings) -> dict[str, Cell]:
    return {size: partial(_measure, size, settings.pick(2, 5)) for size in _SIZES}


EXPERIMENT = Experiment(
    "Other steps that read or write a model", _cells, [Table(note="Least wall time in seconds.")]
)

if __name__ == "__main__":
    main(EXPERIMENT)
