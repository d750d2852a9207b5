"""The filters inside NVFlare's own ServerRunner and controllers. Only the engine is a stand-in."""

import json
from argparse import Namespace
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.shareable import ReservedHeaderKey, Shareable, make_copy
from nvflare.app_common.abstract.model_locator import ModelLocator
from nvflare.app_common.decomposers import numpy_decomposers
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.global_model_eval import GlobalModelEval
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from nvflare.private.fed.server.server_json_config import ServerJsonConfigurator

import zkcred
from ml_adapters.nvflare import MarkFilter, UnmarkFilter
from tests.ml_adapters.nvflare_server import SITES, Script, Server, serving, step
from tests.ml_adapters.traffic import tensors_in
from tests.registries import names, seeded_registry, small_model
from tracing import attacks
from zkcred.errors import MalformedInput


@pytest.fixture
def registry(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(SITES)
    return registry


@pytest.mark.parametrize("kind", [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF])
def test_fedavg_sends_each_site_its_own_copy_and_aggregates_no_mark(registry, kind):
    controller = FedAvg(num_clients=3, num_rounds=2, model=small_model(), task_check_period=0.01)
    controller.save_model = mock.Mock()
    with serving(registry, controller) as server:
        for site in 2 * SITES:
            task = server.task(site)
            copy, change = from_shareable(task).data, step(site)
            assert names(registry.trace(copy).leads) == [site]
            trained = {name: copy[name] + change[name] for name in copy}
            server.submit(site, task, trained if kind == DataKind.WEIGHTS else change, kind)
    final = controller.save_model.call_args.args[0].params
    for name, array in small_model().items():
        expected = array + 2 * np.mean([step(site)[name] for site in SITES], axis=0)
        np.testing.assert_allclose(final[name], expected, atol=1e-6)


def test_whole_weights_are_refused_as_a_difference_and_rounded_ones_can_be_allowed(registry):
    controller = Script(("train", small_model()))
    with serving(registry, controller) as server:
        server.runner.config.task_result_filters["train/in"] = [UnmarkFilter(quantised=True)]
        tasks = {site: server.task(site) for site in SITES}
        first, second, _ = (from_shareable(task).data for task in tasks.values())
        server.submit("site-1", tasks["site-1"], first, DataKind.WEIGHT_DIFF)
        server.submit("site-2", tasks["site-2"], dict(attacks.quantised(second, 3)))
        server.submit("site-3", tasks["site-3"], step("site-3"), DataKind.WEIGHT_DIFF)
    used = [result for result in controller.results if result.params]
    assert sorted(result.meta["client_name"] for result in used) == ["site-2", "site-3"]


def test_certified_rounds_are_refused_since_the_controller_aggregates(registry):
    with pytest.raises(MalformedInput, match="aggregates outside any filter"):
        MarkFilter(str(registry.path), certify_rounds=True)


def test_a_site_that_claims_anothers_name_still_gets_its_own_copy(registry):
    with serving(registry, Script(("train", small_model()))) as server:
        for site in SITES:
            task = server.task(site, claimed_name="site-1")
            assert names(registry.trace(from_shareable(task).data).leads) == [site]
            server.submit(site, task, from_shareable(task).data)


def test_a_revoked_site_gets_no_model_and_the_others_carry_on(registry):
    registry.revoke("site-1")
    script = Script(("train", small_model()))
    with serving(registry, script) as server:
        refusal = server.task("site-1")
        assert set(refusal) == {ReservedHeaderKey.HEADERS}
        assert refusal.get_return_code() == ReturnCode.TASK_DATA_FILTER_ERROR
        with pytest.raises(ValueError, match=r"refused this site.*revoked"):
            from_shareable(refusal)  # as an executor does; NVFlare logs the error at the site
        server.submit("site-1", refusal, step("site-1"), DataKind.WEIGHT_DIFF)
        for site in SITES[1:]:
            task = server.task(site)
            server.submit(site, task, from_shareable(task).data)
    assert [result.meta["client_name"] for result in script.results] == SITES[1:]


def test_tensors_stay_tensors_and_the_final_task_is_certified(registry):
    first, last = (
        {name: torch.tensor(array).bfloat16() for name, array in small_model(seed).items()}
        for seed in (0, 1)
    )
    script = Script(("train", first), ("keep", last))
    with serving(registry, script) as server:
        for site in 2 * SITES:
            task = server.task(site)
            copy = from_shareable(task).data
            assert {tensor.dtype for tensor in copy.values()} == {torch.bfloat16}
            server.submit(site, task, copy)
    assert zkcred.digest(script.results[0].params) == zkcred.digest(first)
    finding = registry.trace(copy)
    assert (finding.release, names(finding.accused)) == ("nvflare-job", ["site-3"])


def test_a_sites_own_model_is_blocked_since_it_would_carry_its_mark_to_others(registry):
    script = Script(("train", small_model()), ("submit", {}))
    with serving(registry, script) as server:
        for site in SITES:
            server.train(site)
        for site in SITES:
            server.submit(site, server.task(site), small_model())
    assert len(script.results) == 3  # of the training


def training_then_validation():
    """NVFlare's FedAvg and GlobalModelEval, and a list that gets each round's base."""
    bases = [small_model()]
    training = FedAvg(num_clients=3, num_rounds=2, model=small_model(), task_check_period=0.01)
    training.save_model = lambda model: bases.append(deepcopy(model.params))
    locator = mock.Mock(spec=ModelLocator)
    locator.get_model_names.return_value = ["best"]
    locator.locate_model = lambda *_: DXO(DataKind.WEIGHTS, bases[-1])
    return training, GlobalModelEval(0.01, model_locator_id="locator"), locator, bases


@pytest.mark.parametrize("tasks", [["train"], ["train", "validate"]])
def test_validation_is_marked_or_refused_and_no_traffic_holds_any_base(registry, tasks):
    numpy_decomposers.register()  # GlobalModelEval keeps its models in files
    training, validation, locator, bases = training_then_validation()
    filters = dict.fromkeys(tasks, (MarkFilter(str(registry.path)),))
    with serving(registry, training, validation, filters=filters) as server:
        server.engine.get_component = {"locator": locator}.get
        for site in 2 * SITES:
            server.train(site)
        for site in SITES:
            task = server.task(site)
            if "validate" in tasks:
                copy = from_shareable(task).data
                assert names(registry.trace(copy).leads) == [site]
                assert tensors_in(server.traffic, copy)  # so the search can find a tensor
                server.submit(site, task, {"accuracy": 1.0}, DataKind.METRICS)
            else:
                assert task is None
                assert "the task 'validate' has no MarkFilter" in server.errors[0]
    assert bool(server.errors) == ("validate" not in tasks)
    assert [tensors_in(server.traffic, base) for base in bases] == [[], [], []]


class Editing(Filter):
    """Another filter, which calls `edit(dxo, context)` on its own copy of the task's DXO."""

    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def process(self, shareable, fl_ctx):
        dxo = deepcopy(from_shareable(shareable))
        self.edit(dxo, fl_ctx)
        return dxo.update_shareable(make_copy(shareable))


def into_meta(dxo, context):
    dxo.meta["prev"] = small_model()


def into_data(dxo, context):
    dxo.data.update(small_model())


def under_other_names(dxo, context):
    dxo.data.update({f"prev.{name}": array for name, array in small_model().items()})


def into_context(dxo, context):
    context.set_prop("prev", small_model(), private=False, sticky=False)


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        (lambda mark: [Editing(into_meta), mark], "holds the unmarked tensor"),
        (lambda mark: [mark, Editing(into_meta)], "holds the unmarked tensor"),
        (lambda mark: [mark, Editing(into_data)], "holds the unmarked tensor"),
        (lambda mark: [mark, Editing(under_other_names)], "holds the unmarked tensor"),
        (lambda mark: [mark, Editing(into_context)], "holds the unmarked tensor"),
        (lambda mark: [mark, mark], "two MarkFilters"),
    ],
)
def test_no_order_of_filters_sends_the_base(registry, chain, cause):
    filters = {"train": chain(MarkFilter(str(registry.path)))}
    with serving(registry, Script(("train", small_model())), filters=filters) as server:
        assert server.task("site-1") is None
    assert cause in server.errors[0]


def test_a_later_filter_may_round_the_copy(registry):
    def halve(dxo, context):
        dxo.data = {name: array.astype(np.float16) for name, array in dxo.data.items()}

    filters = {"train": [MarkFilter(str(registry.path)), Editing(halve)]}
    with serving(registry, Script(("train", small_model())), filters=filters) as server:
        for site in SITES:
            server.train(site)
    assert server.errors == []


def test_a_task_that_ends_while_it_is_filtered_does_not_stop_the_job(registry):
    server = Server(registry, [])
    context, mark = server.context("site-1"), MarkFilter(str(registry.path))
    context.set_prop(FLContextKey.TASK_NAME, "train", private=True, sticky=False)
    mark.handle_event(EventType.BEFORE_TASK_DATA_FILTER, context)
    with pytest.raises(MalformedInput, match="no running workflow"):
        mark.process(DXO(DataKind.WEIGHTS, small_model()).to_shareable(), context)
    assert server.errors == []


def test_a_filter_that_names_no_real_task_stops_the_first_one(registry):
    filters = {"*": [MarkFilter(str(registry.path))]}  # the job API's default, which matches none
    with serving(registry, Script(("train", small_model())), filters=filters) as server:
        assert server.task("site-1") is None
    assert "the task 'train' has no MarkFilter" in server.errors[0]


def test_a_task_that_is_declared_no_model_is_sent_unless_it_holds_a_base(registry):
    script = Script(("train", small_model()), ("stats", small_model(1)), ("stats", small_model()))
    filters = {"train": [MarkFilter(str(registry.path), unmarked=["stats"])]}
    with serving(registry, script, filters=filters) as server:
        for site in SITES:
            server.train(site)
        for site in SITES:
            task = server.task(site)
            assert zkcred.digest(from_shareable(task).data) == zkcred.digest(small_model(1))
            server.submit(site, task, {"count": 1}, DataKind.METRICS)
        assert server.task("site-1") is None
    assert "task 'stats' holds the unmarked tensor" in server.errors[0]


@pytest.mark.parametrize("tasks", [["train"], ["train", "keep"]])
def test_a_job_without_one_usable_reply_fails_and_releases_nothing(registry, tasks):
    with serving(registry, Script(*((task, small_model()) for task in tasks))) as server:
        for site in SITES:
            server.submit(site, server.task(site), {"scales": np.ones(3)})
        assert server.task("site-1") is None
    assert "nothing is released" in server.errors[0]
    assert "'scales'" in server.errors[0]
    assert [release.name for release in registry.releases()] == ["nvflare-job-rounds"]


@pytest.mark.parametrize(
    "shareable",
    [
        DXO(DataKind.WEIGHT_DIFF, small_model()).to_shareable(),
        DXO(DataKind.COLLECTION, {"m": DXO(DataKind.WEIGHTS, small_model())}).to_shareable(),
        DXO(DataKind.WEIGHTS, small_model()).update_shareable(Shareable({"also": small_model()})),
        Shareable({"weights": small_model()}),
    ],
)
def test_a_payload_that_cannot_be_marked_is_not_sent(registry, shareable):
    with pytest.raises(MalformedInput, match="only a DXO of WEIGHTS"):
        MarkFilter(str(registry.path)).process(shareable, Server(registry, []).context("site-1"))


def test_a_filter_that_gets_no_events_sends_nothing(registry):
    shareable = DXO(DataKind.WEIGHTS, small_model()).to_shareable()
    with pytest.raises(MalformedInput, match="gets no events"):
        MarkFilter(str(registry.path)).process(shareable, Server(registry, []).context("site-1"))


def test_an_exported_job_keeps_the_filters_arguments_and_sends_it_events(tmp_path):
    job = FedJob("job")
    job.to_server(FedAvg(num_clients=3, num_rounds=2))
    mark = MarkFilter("/srv/registry", name="v1", colluders=4, unmarked=["stats"])
    job.to_server(mark, filter_type=FilterType.TASK_DATA, tasks=["train"])
    job.to_server(UnmarkFilter(), filter_type=FilterType.TASK_RESULT, tasks=["train"])
    job.export_job(str(tmp_path))
    [path] = tmp_path.rglob("config_fed_server.json")
    [written] = json.loads(path.read_text())["task_data_filters"][0]["filters"]
    assert written["path"] == "ml_adapters.nvflare.MarkFilter"
    assert written["args"] == {
        "registry": "/srv/registry",
        "name": "v1",
        "colluders": 4,
        "unmarked": ["stats"],
    }
    arguments = Namespace(job_id="job", workspace=str(tmp_path))
    workspace = mock.Mock(get_app_custom_dir=lambda job_id: str(tmp_path))
    configurator = ServerJsonConfigurator(workspace, str(path), arguments, str(path.parent))
    with mock.patch("nvflare.private.fed.server.server_json_config.ConfigService"):
        configurator.configure()
    assert MarkFilter in map(type, configurator.runner_config.handlers)
