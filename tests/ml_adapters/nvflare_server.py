"""NVFlare's own ServerRunner in this process, with a stand-in for its engine."""

import pickle
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from nvflare.apis.client import Client
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.shareable import ReservedHeaderKey
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.private.event import fire_event
from nvflare.private.fed.server.server_json_config import WorkFlow
from nvflare.private.fed.server.server_runner import ServerRunner, ServerRunnerConfig

from ml_adapters.nvflare import MarkFilter, UnmarkFilter
from tests.registries import small_model

SITES = ["site-1", "site-2", "site-3"]


class Script(ModelController):
    """Broadcasts each (task, model) in turn, and keeps the results."""

    def __init__(self, *tasks):
        super().__init__(persistor_id="", ignore_result_error=True, task_check_period=0.01)
        self.tasks, self.results = tasks, []

    def run(self):
        for task, model in self.tasks:
            self.results += self.send_model_and_wait(task, FLModel(params=model), targets=SITES)


class Server:
    """`filters` gives each task's outgoing filters, in place of the usual ones."""

    def __init__(self, registry, controllers, filters=None):
        self.engine = mock.Mock(spec=ServerEngineSpec)
        self.contexts = FLContextManager(self.engine, "server", "job")
        self.engine.new_context = self.contexts.new_context
        self.engine.get_clients.return_value = [Client(site, site) for site in SITES]
        self.engine.validate_targets = lambda sites: ([Client(site, site) for site in sites], [])
        self.engine.get_cell = lambda: None
        self.engine.get_component.return_value = None
        for controller in controllers:
            controller.set_communicator(WFCommServer())
        path, out, back = str(registry.path), FilterKey.OUT, FilterKey.IN
        filters = filters or {"train": [MarkFilter(path)], "keep": [MarkFilter(path, final=True)]}
        config = ServerRunnerConfig(
            60,
            0.01,
            [WorkFlow(str(index), each) for index, each in enumerate(controllers)],
            {f"{task}/{out}": chain for task, chain in filters.items()},
            {f"train/{back}": [UnmarkFilter()]},
        )
        self.runner = ServerRunner(config, "job", self.engine)
        self.runner.status = "started"
        self.context("").set_prop(FLContextKey.RUNNER, self.runner, private=True, sticky=True)
        self.handlers = [self.runner, *(each for chain in filters.values() for each in chain)]
        self.engine.fire_event = self.fire_event
        workspace = self.engine.get_workspace.return_value
        workspace.get_run_dir.return_value = str(registry.path.parent / "run")
        self.traffic, self.errors = [], []  # all that sites were sent, and why the job was stopped

    def fire_event(self, event, context):
        if event == EventType.FATAL_SYSTEM_ERROR:
            self.errors.append(context.get_prop(FLContextKey.EVENT_DATA))
        fire_event(event, self.handlers, context)

    def context(self, claimed_name):
        context = self.contexts.new_context()
        context.set_peer_context(FLContextManager(None, claimed_name, "job").new_context())
        return context

    def task(self, site, claimed_name=None):
        """The site's next task, or None once the job was stopped."""
        for _ in range(6000):
            context = self.context(claimed_name or site)
            _, task_id, data = self.runner.process_task_request(Client(site, site), context)
            self.traffic.append(pickle.dumps([data, context.get_all_public_props()]))
            if task_id:
                return data
            if self.errors:
                return None
            time.sleep(0.01)
        pytest.fail("no task came")

    def train(self, site):
        task = self.task(site)
        copy = from_shareable(task).data
        self.submit(site, task, {name: copy[name] + step(site)[name] for name in copy})

    def submit(self, site, task, data, kind=DataKind.WEIGHTS):
        result = DXO(kind, data).to_shareable()
        result.set_cookie_jar(task.get_cookie_jar())
        name, task_id = map(
            task.get_header, (ReservedHeaderKey.TASK_NAME, ReservedHeaderKey.TASK_ID)
        )
        self.runner.process_submission(
            Client(site, site), name, task_id, result, self.context(site)
        )


@contextmanager
def serving(registry, *controllers, filters=None):
    server = Server(registry, controllers, filters)
    thread = threading.Thread(target=server.runner._execute_run)
    thread.start()
    try:
        yield server
        thread.join(30)
        assert not thread.is_alive()
    finally:
        server.runner.abort_signal.trigger(True)
        thread.join()


def step(site):
    random = np.random.default_rng(SITES.index(site))
    return {
        name: random.normal(0, 0.003, array.shape).astype(np.float32)
        for name, array in small_model().items()
    }
