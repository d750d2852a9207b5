"""NVFlare: `MarkFilter` on the server's task data, and `UnmarkFilter` on its task results."""

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ml_adapters.bases import BaseDetector
from tracing import Federation, Registry
from tracing.extras import require
from tracing.federation import Delivery, Reply
from tracing.federation.tensors import widened
from zkcred.arrays import Model, as_array
from zkcred.errors import MalformedInput

require("nvflare", "nvflare", "An NVFlare filter")

from nvflare.apis.dxo import DXO, DataKind, from_shareable  # noqa: E402
from nvflare.apis.dxo_filter import DXOFilter  # noqa: E402
from nvflare.apis.event_type import EventType  # noqa: E402
from nvflare.apis.filter import Filter  # noqa: E402
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReturnCode  # noqa: E402
from nvflare.apis.fl_context import FLContext  # noqa: E402
from nvflare.apis.shareable import ReservedHeaderKey, Shareable, make_copy  # noqa: E402

_RUN = "zkcred.run"
# These two last for one request of one site.
_UNMARKED = "zkcred.unmarked"  # the names of the tasks that hold no model
_MARKED = "zkcred.marked"  # the base and the copy, or two empty models if none was made
_starting = threading.Lock()


@dataclass
class _Run:
    """What a job's filters share, since NVFlare builds each of them on its own."""

    federation: Federation
    latest: dict[tuple[str, str], tuple[str, Delivery]] = field(default_factory=dict)
    bases: BaseDetector = field(default_factory=BaseDetector)
    refusal: str | None = None  # why a reply was last refused
    accepted: bool = False  # whether any reply was
    restored_round: int = 0  # the last round of which the controller got a reply without its mark

    @property
    def restored(self) -> bool:
        """Whether the next model comes from such replies, and need not be searched for marks."""
        return self.restored_round == self.federation.round

    def require_training(self) -> None:
        if self.refusal and not self.accepted:
            raise MalformedInput(
                "no site's reply could be used, so nothing is released; "
                f"mend this and run again: {self.refusal}"
            )


class MarkFilter(Filter):  # type: ignore[misc]
    """Give each site its own copy of a task's weights. A site is enrolled under its NVFlare name.

    `name` is the final release's, by default "nvflare-JOB_ID". With `final`, the filter ends the
    training and sends certified copies. The rest is as for `Federation.create`.

    A task that has a payload and no MarkFilter stops the job, unless `unmarked` names it.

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
        unmarked: Sequence[str] = (),
        certify_rounds: bool = False,
    ) -> None:
        super().__init__()
        if certify_rounds:
            raise MalformedInput(
                "NVFlare's controller aggregates outside any filter, so nothing here can clip the "
                "replies and add the noise; certify rounds with tracing.Federation or in Flower"
            )
        # The job API writes a component's arguments from attributes of the same names.
        self.registry, self._name, self.final = registry, name, final
        self.colluders, self.exclude, self.trained_on = colluders, exclude, trained_on
        self.unmarked = [unmarked] if isinstance(unmarked, str) else unmarked

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        """NVFlare runs a filter only for the tasks listed, but tells it of every task.

        An event cannot stop a task, so it adds a filter that can.
        """
        run: _Run | None = fl_ctx.get_prop(_RUN)
        with _stopping_the_job(self, fl_ctx):
            if event_type == EventType.BEFORE_TASK_DATA_FILTER:
                _append_filter(_BaseFilter, FilterKey.OUT, fl_ctx)
                unmarked = {*fl_ctx.get_prop(_UNMARKED, ()), *self.unmarked}
                fl_ctx.set_prop(_UNMARKED, unmarked, private=True, sticky=False)
            elif event_type == EventType.BEFORE_TASK_RESULT_FILTER and run:
                _append_filter(UnmarkFilter, FilterKey.IN, fl_ctx)
            elif event_type == EventType.END_WORKFLOW and run:
                run.require_training()

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        with _stopping_the_job(self, fl_ctx):
            dxo = self._weights_to_mark(shareable, fl_ctx)
        if dxo is None:
            return shareable
        task = _task(shareable, fl_ctx)  # may have just timed out, which must not stop the job
        with _stopping_the_job(self, fl_ctx):
            return self._mark(shareable, dxo, task, fl_ctx)

    def _weights_to_mark(self, shareable: Shareable, fl_ctx: FLContext) -> DXO | None:
        if fl_ctx.get_prop(_MARKED) is not None:
            raise MalformedInput("this task has two MarkFilters, so it is not sent; remove one")
        fl_ctx.set_prop(_MARKED, ({}, {}), private=True, sticky=False)
        if not _has_payload(shareable):
            return None
        dxo = _weights(shareable)
        if fl_ctx.get_prop(_UNMARKED) is None:
            raise MalformedInput(
                "MarkFilter gets no events here, so it cannot watch the other tasks and this one "
                "is not sent; add it to the job's own filters on the server"
            )
        return dxo

    def _mark(self, shareable: Shareable, dxo: DXO, task: Any, fl_ctx: FLContext) -> Shareable:
        run, site = self._join(dxo.data, fl_ctx), task.client.name
        run.bases.remember(dxo.data)
        federation, outgoing = run.federation, make_copy(shareable)
        try:
            federation.admit(site)
        except MalformedInput as error:  # were it raised, NVFlare would cancel every site's task
            self.log_warning(fl_ctx, f"zkcred: {error}")
            del outgoing["DXO"]
            # A site runs none of our code, but NVFlare logs a content type that it did not expect.
            reason = f"no model, since zkcred on the server refused this site: {error}"
            outgoing.set_header(ReservedHeaderKey.CONTENT_TYPE, reason)
            outgoing.set_return_code(ReturnCode.TASK_DATA_FILTER_ERROR)
            return outgoing
        if self.final:
            run.require_training()
            federation.advance(dxo.data, restored=run.restored)
            copy = federation.finish().issue(site)
        else:
            copy, delivery = federation.relay(site, dxo.data, restored=run.restored)
            run.latest[site, task.task.name] = task.id, delivery
        # All sites share the task's payload, so nothing in it is changed.
        marked = DXO(DataKind.WEIGHTS, _like(dxo.data, copy), dict(dxo.meta))
        fl_ctx.set_prop(_MARKED, (dxo.data, dict(marked.data)), private=True, sticky=False)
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
                run.bases.remember(federation.base)
                fl_ctx.set_prop(_RUN, run, private=True, sticky=True)
            return run


class UnmarkFilter(DXOFilter):  # type: ignore[misc]
    """Take the site's mark out of returned weights. A WEIGHT_DIFF is already free of it.

    With `quantised`, sites may round their weights so far that the mark is gone.
    """

    def __init__(self, quantised: bool = False) -> None:
        super().__init__([DataKind.WEIGHTS, DataKind.WEIGHT_DIFF], None)
        self.quantised = quantised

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
        restored = None
        try:
            run.federation.admit(delivery.client)
            if dxo.data_kind == DataKind.WEIGHTS:
                weights = delivery.restore(Reply(dxo.data, quantised=self.quantised))
                restored = DXO(DataKind.WEIGHTS, _like(dxo.data, weights), dxo.meta)
            else:  # refuses whole weights under the wrong kind, whose mark would enter the base
                delivery.subtract_copy(Reply(dxo.data, difference=True))
        except MalformedInput as error:
            run.refusal = str(error)
            raise
        run.accepted, run.restored_round = True, delivery.round.number
        return restored


class _BaseFilter(Filter):  # type: ignore[misc]
    """The last filter of every task. It refuses whatever could give a site unmarked weights."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        with _stopping_the_job(self, fl_ctx):
            task, marked = fl_ctx.get_prop(FLContextKey.TASK_NAME), fl_ctx.get_prop(_MARKED)
            declared = task in fl_ctx.get_prop(_UNMARKED, ())
            if marked is None and not declared and _has_payload(shareable):
                raise MalformedInput(
                    f"the task {task!r} has no MarkFilter, so it is not sent; add it to the "
                    "filter's tasks, or if it holds no model, to MarkFilter(unmarked=)"
                )
            rest = _without_copy(shareable, *marked) if marked else shareable
            if run := fl_ctx.get_prop(_RUN):
                # NVFlare sends the context's public properties along with the task.
                run.bases.require_absent([rest, fl_ctx.get_all_public_props()], f"task {task!r}")
        return shareable


def _without_copy(shareable: Shareable, base: Model, copy: Model) -> Mapping[str, Any]:
    """The task less its marked tensors, which later filters may have cast or quantised."""
    if not copy or "DXO" not in shareable:
        return dict(shareable)
    dxo = from_shareable(shareable)
    others = {
        name: value
        for name, value in dxo.data.items()
        if name not in copy or not _is_copy(value, base[name], copy[name])
    }
    return {**shareable, "DXO": [others, dxo.meta]}


def _is_copy(sent: Any, base: Any, copy: Any) -> bool:
    """Whether a tensor has the copy's shape, and has not been taken back to the base."""
    if sent is copy:
        return True
    if getattr(sent, "shape", None) != copy.shape:
        return False
    sent, base, copy = (widened(as_array(each)) for each in (sent, base, copy))
    return not (np.linalg.norm(sent - base) < np.linalg.norm(copy - base) / 2)


def _append_filter(kind: type[Filter], direction: str, fl_ctx: FLContext) -> None:
    """Make sure that the present task's filters in that direction include one of this kind."""
    config = fl_ctx.get_prop(FLContextKey.RUNNER).config
    chains = config.task_data_filters if direction == FilterKey.OUT else config.task_result_filters
    key = fl_ctx.get_prop(FLContextKey.TASK_NAME) + FilterKey.DELIMITER + direction
    chain = chains.get(key) or []
    if not any(isinstance(each, kind) for each in chain):
        chains[key] = [*chain, kind()]  # a new list, since several tasks can share one


@contextmanager
def _stopping_the_job(component: Filter, fl_ctx: FLContext) -> Iterator[None]:
    """After a filter's error NVFlare only drops the task, and the job could end as a success."""
    try:
        yield
    except Exception as error:
        component.system_panic(f"zkcred: {error}", fl_ctx)
        raise


def _has_payload(shareable: Shareable) -> bool:
    payload = shareable.keys() - {ReservedHeaderKey.HEADERS}
    if payload == {"DXO"}:
        return bool(from_shareable(shareable).data)
    return bool(payload)


def _weights(shareable: Shareable) -> DXO:
    """The task's weights. Any other payload could hide a model."""
    payload = shareable.keys() - {ReservedHeaderKey.HEADERS}
    if payload == {"DXO"} and (dxo := from_shareable(shareable)).data_kind == DataKind.WEIGHTS:
        return dxo
    raise MalformedInput(
        "MarkFilter can mark only a DXO of WEIGHTS, so this task is not sent; send whole "
        "weights, or move a task that holds no model from the filter's tasks to its unmarked="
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
