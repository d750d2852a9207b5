"""The filters in NVFlare's own simulator, whose server and sites talk over loopback."""

import subprocess
import sys
from pathlib import Path

from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType

import tracing
from ml_adapters.nvflare import MarkFilter, UnmarkFilter
from tests.ml_adapters.nvflare_site import AveragingController, RecordingSite
from tests.ml_adapters.traffic import tensors_in
from tests.registries import names, seeded_registry, small_model

SITES = ["site-1", "site-2"]


def test_no_task_that_reaches_a_site_holds_a_marked_tensor_of_any_base(tmp_path, monkeypatch):
    registry, bases, seen = seeded_registry(tmp_path / "reg"), tmp_path / "bases", tmp_path / "seen"
    registry.enroll_many(SITES)
    for folder in (bases, seen):
        folder.mkdir()
    tracing.write_model(small_model(), None, bases / "0.safetensors")
    job, path = FedJob("job", min_clients=2), str(registry.path)
    job.to_server(AveragingController(str(bases)))
    job.to_server(MarkFilter(path), filter_type=FilterType.TASK_DATA, tasks=["train", "validate"])
    job.to_server(MarkFilter(path, final=True), filter_type=FilterType.TASK_DATA, tasks=["keep"])
    job.to_server(UnmarkFilter(), filter_type=FilterType.TASK_RESULT, tasks=["train"])
    job.to_clients(RecordingSite(str(seen)), tasks=["*"])
    job.export_job(str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    simulator = [sys.executable, "-m", "nvflare.private.fed.app.simulator.simulator"]
    options = ["-w", tmp_path / "work", "-c", ",".join(SITES), "-t", "2"]
    ran = subprocess.run(
        [*simulator, tmp_path / "job", *options], capture_output=True, timeout=600, check=False
    )

    copies = sorted(seen.glob("*.safetensors"))
    assert len(copies) == 8, ran.stdout[-4000:] + ran.stderr[-4000:]
    traffic = [copy.with_suffix("").read_bytes() for copy in copies]
    found = [tensors_in(traffic, tracing.open_model(base)) for base in bases.iterdir()]
    assert found == [[], [], []]
    assert tensors_in(traffic, tracing.open_model(copies[0]))  # so the search can find a tensor
    for copy in copies:
        site, task, _ = copy.name.split("_")
        finding = registry.trace(tracing.open_model(copy))
        assert names(finding.accused if task == "keep" else finding.leads) == [site]
