import gzip
import json
import struct
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from benchmarks import harness
from benchmarks.harness import Experiment, Plot, Settings, Table
from benchmarks.support import data
from zkcred.errors import MalformedInput


def squares(ran, failing=None):
    def cell(n):
        if n == failing:
            raise KeyboardInterrupt
        ran.append(n)
        return [{"n": n, "square": np.int64(n * n)}]

    def cells(settings):
        return {f"n={n}": partial(cell, n) for n in settings.pick([1, 2, 3], [4])}

    return Experiment("Squares", cells)


def test_an_interrupted_run_resumes_and_a_fresh_one_starts_over(tmp_path):
    ran = []
    with pytest.raises(KeyboardInterrupt):
        harness.run("squares", squares(ran, failing=3), Settings(), tmp_path)
    report = harness.run("squares", squares(ran), Settings(), tmp_path)
    assert ran == [1, 2, 3]
    assert "| 3   | 9      |" in report
    assert "3 of 3 cells" in harness.run(
        "squares", squares(ran), Settings(), tmp_path, fresh=True, only="n=[12]"
    )
    harness.run("squares", squares(ran), Settings("full"), tmp_path)
    assert ran == [1, 2, 3, 1, 2, 4]


def test_a_run_writes_markdown_a_plot_and_json_that_names_the_machine(tmp_path):
    tables = [Table("Growth", plot=Plot("n", "square", log="y"))]
    report = harness.run(
        "squares", Experiment("Squares", squares([]).cells, tables), Settings(), tmp_path
    )
    assert (tmp_path / "squares-quick.md").read_text() == report
    assert (tmp_path / "squares-quick-1.png").read_bytes().startswith(b"\x89PNG")
    stored = json.loads((tmp_path / "squares-quick.json").read_text())
    assert stored["tables"][0]["rows"][2] == {"n": 3, "square": 9}
    assert stored["cells"]["n=1"]["machine"]["versions"]["numpy"] == np.__version__


def test_parallel_cells_run_in_other_processes_and_outlive_a_failing_one(tmp_path):
    package = tmp_path / "benchmarks"
    package.mkdir()
    (package / "__init__.py").write_text(
        f"__path__.append({str(Path(harness.__file__).parents[1])!r})"
    )
    (package / "inverse.py").write_text(
        "from benchmarks.harness import *\n"
        "from multiprocessing import parent_process\n"
        "cell = lambda n: lambda: [{'inverse': 1 / n, 'child': bool(parent_process())}]\n"
        "EXPERIMENT = Experiment('', lambda settings: {str(n): cell(n) for n in (0, 1, 2)})\n"
        "if __name__ == '__main__': main(EXPERIMENT)\n"
    )
    command = [sys.executable, "-m", "benchmarks.inverse", "--jobs", "2"]
    assert b"ZeroDivisionError" in subprocess.run(command, cwd=tmp_path, capture_output=True).stderr
    kept = json.loads((tmp_path / "results" / "inverse-quick.cells.json").read_text())
    assert kept.keys() == {"1", "2"}
    assert kept["2"]["rows"] == [{"inverse": 0.5, "child": True}]


def test_the_list_holds_experiments_and_no_helper_module():
    listed = [
        line.split()[0]
        for line in CliRunner().invoke(harness.command, ["--list"]).output.splitlines()
    ]
    assert "tramark" in listed
    assert "networks" not in listed
    assert "see --list" in CliRunner().invoke(harness.command, ["networks"]).output


def test_every_benchmark_imports_and_names_its_cells(tmp_path):
    files = sorted(Path(harness.__file__).parents[1].glob("*/[!_]*.py"))
    assert len({file.stem for file in files}) == len(files) > len(harness.discover()) > 30
    for file in files:
        module = import_module(f"benchmarks.{file.stem}")
        if file.stem in harness.discover():
            assert module.EXPERIMENT.cells(Settings(folder=tmp_path))


def test_timed_calls_are_interleaved():
    order = []
    timings = harness.time_calls({name: partial(order.append, name) for name in "ab"}, repeats=2)
    assert "".join(order) == "ababab"
    assert 0 <= timings["a"].wall_min <= timings["a"].wall_median


def test_the_paired_interval_is_students():
    first, second = [91.2, 90.1, 92.4, 91.0], [90.9, 90.2, 91.8, 90.5]
    ours = harness.paired_interval(first, second)
    assert (ours.low, ours.high) == pytest.approx(
        stats.ttest_rel(first, second).confidence_interval()
    )
    assert str(harness.interval([1.0])) == "1.00"


def test_means_are_taken_within_groups():
    rows = [
        {"m": "a", "seed": 1, "x": 1},
        {"m": "b", "seed": 1, "x": 5},
        {"m": "a", "seed": 2, "x": 2},
    ]
    assert harness.mean_by(rows, "m") == [
        {"m": "a", "x": 1.5, "runs": 2},
        {"m": "b", "x": 5, "runs": 1},
    ]


def test_idx_images_keep_their_labels(tmp_path):
    labels = np.arange(10, dtype=np.uint8)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 10, 2, 3) + labels.repeat(6).tobytes()
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 10) + labels.tobytes())
        )
    fashion = data.load("fashion", tmp_path)
    assert (fashion.shape, fashion.classes) == ((1, 2, 3), 10)
    assert fashion.test.x[:, 0, 0, 0] == pytest.approx((fashion.test.y - 4.5) / labels.std())
    with pytest.raises(MalformedInput, match=r"cifar10_train\.npz is missing"):
        data.load("cifar10", tmp_path)


def test_jammertest_holds_out_stretches_of_each_recording(tmp_path):
    time = np.arange(800)
    np.savez(
        tmp_path / "gnss_jammertest2023_features.npz",
        x=time[:, None],
        y=time % 4,
        recording=time // 400,
    )
    held_out = np.sort(data.load("jammertest", tmp_path).test.x[:, 0])
    assert held_out.tolist() == [t for t in time if t % 40 >= 30]
