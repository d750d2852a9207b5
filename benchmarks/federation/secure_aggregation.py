"""The example app under SecAgg+, on a real SuperLink on loopback, with a node that drops out."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import tracing
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from examples import flower_on_loopback as loopback
from examples.flower_app.spirals import task
from tracing.certificates.accusation import standard_scores
from zkcred.arrays import Array

CLIENTS = ["alice", "bob", "carol", "dave"]

# Appended to the client app. Each node notes its copies, its trained models and what it uploads.
_NOTING = """

import io
from pathlib import Path

import numpy as np


def note(message, context, kind, arrays):
    name = Path(context.node_config["zkcred-key"]).stem
    np.savez(Path.home() / "seen" / f"{name}-{message.metadata.group_id}-{kind}", *arrays)
    return name


def training_mod(message, context, call_next):
    name = note(message, context, "copy", message.content["fitins.parameters"].to_numpy_ndarrays())
    if (name, message.metadata.group_id) == ("dave", "1"):
        raise RuntimeError("dave drops out, after the others have masked against it")
    reply = call_next(message, context)
    note(message, context, "trained", reply.content["fitres.parameters"].to_numpy_ndarrays())
    return reply


def upload_mod(message, context, call_next):
    reply = call_next(message, context)
    if masked := reply.content["secaggplus_configs"].get("masked_params"):
        note(message, context, "masked", [np.load(io.BytesIO(each)) for each in masked[1:]])
    if clear := [a.numpy() for each in reply.content.array_records.values() for a in each.values()]:
        note(message, context, "clear", clear)
    return reply


app = TracedClientApp(client_fn, mods=[upload_mod, secaggplus_mod, training_mod])
"""


def deployed(home: Path) -> tracing.Registry:
    app = shutil.copytree(loopback.APP, home.with_name("app"))
    project = (app / "pyproject.toml").read_text(encoding="utf-8")
    (app / "pyproject.toml").write_text(project.replace('"spirals.', '"spirals.secure_'), "utf-8")
    with (app / "spirals" / "secure_client_app.py").open("a", encoding="utf-8") as source:
        source.write(_NOTING)
    (home / "seen").mkdir(parents=True)
    registry, configs = loopback.set_up(home, CLIENTS)
    log = loopback.run(app, home, configs)
    if log.count("Secure aggregation completed") != 2:
        raise RuntimeError(log)
    return registry


def measure() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        home = Path(folder, "home")
        registry = deployed(home)
        seen = {tuple(path.stem.split("-")): _load(path) for path in (home / "seen").iterdir()}
        rounds, final = registry.releases()
        slots = {name: registry.recipient(name).slot for name in CLIENTS}
        leads, innocents, shifts, correlations = [], [], [], []
        code = rounds.code("rounds")
        for (name, number, kind), model in seen.items():
            if kind == "masked":
                update = seen[name, number, "trained"]["2"] - seen[name, number, "copy"]["2"]
                correlations.append(abs(np.corrcoef(update.ravel(), model["2"].ravel())[0, 1]))
            elif kind != "clear":
                leads.append([lead.name for lead in registry.trace(model).leads] == [name])
                readout = rounds.carrier("rounds").read(model)
                assert readout
                others = [slot for other, slot in slots.items() if other != name]
                scores = standard_scores(readout.values, code, others)
                innocents += scores.tolist()
                # Four rows make only six pairs, whose chance agreement every score repeats.
                by_chance = standard_scores(2.0 * code.row(slots[name]) - 1, code, others)
                shifts += (scores - by_chance).tolist()
        certified = []
        for path in home.glob("*.safetensors"):
            with tracing.open_model(path, suspect=True) as copy:
                accused = [entry.name for entry in registry.trace(copy).accused]
            certified.append(accused == [path.stem.partition("-")[0]])
        arrays = [final.base[str(place)] for place in range(len(final.base))]
        figures = {
            "masked uploads, of 8": len(correlations),
            "uploads with arrays in the clear": sum(kind == "clear" for *_, kind in seen),
            "largest correlation of an upload with its update": max(correlations),
            "the deviation of that by chance": final.base["2"].size ** -0.5,
            "round copies and trained models that lead to their client": _count(leads),
            "final copies certified": _count(certified),
            "innocents' scores": len(innocents),
            "their mean": np.mean(innocents),
            "their deviation": np.std(innocents),
            "their largest": np.abs(innocents).max(),
            "their mean shift from the score against the leaker's bare row": np.mean(shifts),
            "their largest shift": np.abs(shifts).max(),
            "final accuracy": task.accuracy(arrays, *task.load_data(1000)),
        }
    for figure, value in figures.items():
        yield {"figure": figure, "value": value if isinstance(value, str) else f"{value:.3g}"}


def _load(path: Path) -> dict[str, Array]:
    with np.load(path) as archive:
        return {name.removeprefix("arr_"): archive[name] for name in archive}


def _count(outcomes: list[bool]) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {"two rounds": measure}


EXPERIMENT = Experiment("Federations: secure aggregation on a SuperLink", cells, [Table()])

if __name__ == "__main__":
    main(EXPERIMENT)
