"""A site for NVFlare's simulator, which keeps every byte of every task that reaches it."""

import pickle
import uuid
from pathlib import Path

from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.model_controller import ModelController

import tracing


class RecordingSite(Executor):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        weights, site = from_shareable(shareable).data, fl_ctx.get_identity_name()
        path = Path(self.folder, f"{site}_{task_name}_{uuid.uuid4().hex}")
        path.write_bytes(
            pickle.dumps([shareable, fl_ctx.get_peer_context().get_all_public_props()])
        )
        tracing.write_model(weights, None, path.with_suffix(".safetensors"))
        if task_name != "train":
            return DXO(DataKind.METRICS, {"accuracy": 1.0}).to_shareable()
        return DXO(DataKind.WEIGHTS, {n: a + 0.001 for n, a in weights.items()}).to_shareable()


class AveragingController(ModelController):
    """Two rounds of training and validation, and a last task. It saves each base in `folder`."""

    def __init__(self, folder):
        super().__init__(persistor_id="", task_check_period=0.05)
        self.folder = folder

    def run(self):
        model = dict(tracing.open_model(Path(self.folder, "0.safetensors")))
        for number in (1, 2):
            replies = self.send_model_and_wait("train", FLModel(params=model))
            model = {n: sum(each.params[n] for each in replies) / len(replies) for n in model}
            tracing.write_model(model, None, Path(self.folder, f"{number}.safetensors"))
        for task in ("validate", "keep"):
            self.send_model_and_wait(task, FLModel(params=model))
