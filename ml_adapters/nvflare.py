"""NVFlare: `MarkFilter` on the server's task data, and `UnmarkFilter` on its task results."""

import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracing import Federation, Registry
from tracing.extras import require
from tracing.federation import Delivery
from zkcred.arrays import Model
from zkcred.errors import MalformedInput

require("nvflare", "nvflare", "An NVFlare filter")

from nvflare.apis.dxo import DXO, DataKind, from_shareable  # noqa: E402
from nvflare.apis.dxo_filter import DXOFilter  # noqa: E402
from nvflare.apis.filter import Filter  # noqa: E402
from nvflare.apis.fl_constant import FLContextKey, ReturnCode  # noqa: E402
from nvflare.apis.fl_context import FLContext  # noqa: E402
from nvflare.apis.shareable import ReservedHeaderKey, Shareable, make_copy  # noqa: E402

_RUN = "zkcred.run"
_starting = threading.Lock()


@dataclass
class _Run:
    """What a job's filters share, since NVFlare builds each of them on its own."""

    federation: Federation
    latest: dict[tuple[str, str], tuple[str, Delivery]] = field(default_factory=dict)


class MarkFilter(Filter):  # type: ignore[misc]
    """Give each site its own copy of a task's weights. A site is enrolled under its NVFlare name.

    `name` is the final release's, by default "nvflare-JOB_ID". With `final`, the filter ends the
    training and sends certified copies. The rest is as for `Federation.create`.

    It is no `DXOFilter`, because those let through whatever they do not understand.
    """

    def __init__(
        self,
        registry: str,
        name: str | None = None,
        final: bool = False,
        colluders: int = 8,
        exclude: Sequence[str] = (),
        trained_on: Sequence[str] = (),
    ) -> None:
        super().__init__()
        # The job API writes a component's arguments from attributes of the same names.
        self.registry, self._name, self.final = registry, name, final
        self.colluders, self.exclude, self.trained_on = colluders, exclude, trained_on

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        dxo = _weights(shareable)
        if dxo is None:
            return shareable
        task = _task(shareable, fl_ctx)
        run, site = self._join(dxo.data, fl_ctx), task.client.name
        federation, outgoing = run.federation, make_copy(shareable)
        try:
            federation.admit(site)
        except MalformedInput as error:  # were it raised, NVFlare would cancel every site's task
            self.log_warning(fl_ctx, f"zkcred: {error}")
            del outgoing["DXO"]
            outgoing.set_header(ReservedHeaderKey.CONTENT_TYPE, None)
            outgoing.set_return_code(ReturnCode.TASK_DATA_FILTER_ERROR)
            return outgoing
        if self.final:
            federation.advance(dxo.data)
            copy = federation.finish().issue(site)
        else:
            copy, delivery = federation.relay(site, dxo.data)
            run.latest[site, task.task.name] = task.id, delivery
        # All sites share the task's payload, so nothing in it is changed.
        marked = DXO(DataKind.WEIGHTS, _like(dxo.data, copy), dict(dxo.meta))
        return marked.update_shareable(outgoing)

    def _join(self, weights: Model, fl_ctx: FLContext) -> _Run:
        with _starting:
            run: _Run | None = fl_ctx.get_prop(_RUN)
            if run is None:
                federation = Federation.resume(
                    Registry.open(self.registry),
                    weights,
                    name=self._name or f"nvflare-{fl_ctx.get_job_id()}",
                    colluders=self.colluders,
                    exclude=self.exclude,
                    trained_on=self.trained_on,
                )
                run = _Run(federation)
                fl_ctx.set_prop(_RUN, run, private=True, sticky=True)
            return run


class UnmarkFilter(DXOFilter):  # type: ignore[misc]
    """Take the site's mark out of returned weights. A WEIGHT_DIFF is already free of it."""

    def __init__(self) -> None:
        super().__init__([DataKind.WEIGHTS, DataKind.WEIGHT_DIFF], None)

    def process_dxo(self, dxo: DXO, shareable: Shareable, fl_ctx: FLContext) -> DXO | None:
        run: _Run | None = fl_ctx.get_prop(_RUN)
        task_id = shareable.get_header(ReservedHeaderKey.TASK_ID)
        latest = list(run.latest.values()) if run else []  # a copy, since other threads add to it
        delivery = dict(latest).get(task_id)
        if run is None or delivery is None:
            raise MalformedInput(
                "these weights answer no task that MarkFilter has just marked, so their mark "
                "cannot be removed; put MarkFilter on the task, and ask no site for its own model"
            )
        run.federation.admit(delivery.client)
        if dxo.data_kind == DataKind.WEIGHT_DIFF:
            return None
        return DXO(DataKind.WEIGHTS, _like(dxo.data, delivery.restore(dxo.data)), dxo.meta)


def _weights(shareable: Shareable) -> DXO | None:
    """The task's weights, or None if it has no payload. Any other payload could hide a model."""
    payload = shareable.keys() - {ReservedHeaderKey.HEADERS}
    if not payload:
        return None
    if payload == {"DXO"} and (dxo := from_shareable(shareable)).data_kind == DataKind.WEIGHTS:
        return dxo if dxo.data else None
    raise MalformedInput(
        "MarkFilter can mark only a DXO of WEIGHTS, so this task is not sent; "
        "send whole weights, or leave the filter off a task that holds no model"
    )


def _task(shareable: Shareable, fl_ctx: FLContext) -> Any:
    """The server's record of the assignment, whose site was authenticated by its token.

    The name in the peer context is only what the site says, and would let it frame another.
    """
    workflow = getattr(fl_ctx.get_prop(FLContextKey.RUNNER), "current_wf", None)
    task_id = shareable.get_header(ReservedHeaderKey.TASK_ID)
    task = workflow and workflow.controller.communicator.process_task_check(task_id, fl_ctx)
    if not task:
        raise MalformedInput("no running workflow assigned this task; put MarkFilter on the server")
    return task


def _like(original: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """`model` in the original's order, with PyTorch tensors wherever that has them."""
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(value, torch.Tensor) for value in original.values()):
        return {name: model[name] for name in original}
    from ml_adapters.pytorch.training import as_tensor

    return {name: as_tensor(model[name]) for name in original}
