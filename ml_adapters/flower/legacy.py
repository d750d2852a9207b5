"""Flower's legacy API, `flwr.server.strategy`, on which SecAgg+ and most older apps run."""

from collections.abc import Callable
from dataclasses import replace
from logging import WARNING
from typing import Any

from flwr.app import Context
from flwr.common import FitRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.logger import log
from flwr.server import ClientManager, LegacyContext, ServerApp, ServerAppComponents
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg, Strategy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid

from ml_adapters.flower.traced_run import TracedRun, private_registry, require_plain_average
from tracing import Registry
from tracing.federation.sums import require_update
from tracing.federation.tensors import checked, moved
from zkcred.arrays import Model, as_model
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_PATIENCE = 3600.0  # seconds that a hand-out waits, unless the app sets a round's timeout
_NO_CERTIFIED_SECAGG = (
    "under SecAgg+ a node can forge the divisor of the sum, and so amplify another's update beyond "
    "the noise; choose either certify_rounds or secure aggregation"
)


class TracedWorkflow:
    """Wraps a `DefaultWorkflow`, with or without SecAgg+. The options are `Traced`'s."""

    def __init__(
        self, workflow: DefaultWorkflow, registry: Registry | PathLike, **options: Any
    ) -> None:
        if not isinstance(workflow, DefaultWorkflow):
            raise MalformedInput(
                "TracedWorkflow wraps the whole run, as in "
                "TracedWorkflow(DefaultWorkflow(fit_workflow=...), registry)"
            )
        if options.get("certify_rounds") and isinstance(workflow.fit_workflow, SecAggPlusWorkflow):
            raise MalformedInput(_NO_CERTIFIED_SECAGG)
        self.workflow, self.registry, self._options = workflow, private_registry(registry), options

    def __call__(self, grid: Grid, context: Context) -> None:
        if not isinstance(context, LegacyContext):
            raise MalformedInput("a workflow needs a LegacyContext, which holds the strategy")
        run, own = TracedRun(grid, self.registry, **self._options), context.strategy
        context.strategy = strategy = _LegacyStrategy(own, run)
        try:
            self.workflow(run.gate, context)
        finally:
            context.strategy = own
        strategy.finish(context.config.round_timeout)


class TracedServerApp(ServerApp):
    """In place of `ServerApp(server_fn=...)`. The options are `Traced`'s."""

    def __init__(
        self,
        server_fn: Callable[[Context], ServerAppComponents],
        registry: Registry | PathLike,
        **options: Any,
    ) -> None:
        super().__init__()

        # The registry is opened only here, since every node has the app's source too.
        @self.main()
        def main(grid: Grid, context: Context) -> None:
            run, parts = TracedRun(grid, private_registry(registry), **options), server_fn(context)
            own = parts.server.strategy if parts.server else parts.strategy or FedAvg()
            strategy = _LegacyStrategy(own, run)
            if parts.server:
                parts.server.set_strategy(strategy)
            else:
                parts = replace(parts, strategy=strategy)
            ServerApp(server_fn=lambda _: parts)(run.gate, context)
            strategy.finish(parts.config.round_timeout if parts.config else None)


class _LegacyStrategy(Strategy):
    """The app's strategy, resumed from the stored base, and given whole models to aggregate."""

    def __init__(self, strategy: Strategy, run: TracedRun) -> None:
        self._strategy, self._run = strategy, run
        self._aggregate: Parameters | None = None  # the latest

    def finish(self, timeout: float | None) -> None:
        if self._aggregate is None:
            self._run.gate.require_training(folded=False)
            raise MalformedInput("no round was completed, so nothing is released or handed out")
        self._run.finish(_model(self._aggregate), timeout or _PATIENCE)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        # Asked even on resuming, since strategies keep their own state from this call.
        initial = self._strategy.initialize_parameters(client_manager)
        stored = self._run.stored_base()
        if stored is None:
            return initial
        if initial is not None:
            self._run.join(_model(initial))  # refuses another architecture
        if getattr(self._strategy, "current_weights", None) is not None:
            # FedAdam and its kin take their next step from here, and not from what was sent.
            self._strategy.current_weights = _arrays(stored)  # type: ignore[attr-defined]
        if getattr(self._strategy, "initial_parameters", None) is not None:  # as FedAvgM does
            self._strategy.initial_parameters = _parameters(stored)  # type: ignore[attr-defined]
        return _parameters(stored)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Any:
        if self._run.join(_model(parameters)).certified_rounds:
            require_plain_average(self._strategy, FedAvg, "aggregate_fit")
        self._run.gate.masked.clear()
        return self._strategy.configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Any]
    ) -> tuple[Parameters | None, dict[str, Any]]:
        run = self._run
        if results and run.gate.masked:
            results = self._with_whole_models(results)
        aggregate, metrics = self._strategy.aggregate_fit(server_round, results, failures)
        if aggregate and run.federation.certified_rounds:
            base = run.fold({proxy.node_id: result.num_examples for proxy, result in results})
            aggregate = None if base is None else _parameters(base)
        self._aggregate = aggregate or self._aggregate
        return aggregate, metrics

    def _with_whole_models(
        self, results: list[tuple[ClientProxy, FitRes]]
    ) -> list[tuple[ClientProxy, FitRes]]:
        """Under SecAgg+ every result holds the same mean, which is that of the nodes' updates."""
        federation = self._run.federation
        if federation.certified_rounds:
            raise MalformedInput(_NO_CERTIFIED_SECAGG)
        base = federation.base
        try:
            mean = dict(checked(_model(results[0][1].parameters), base, "the secure sum"))
            require_update(mean, base)
        except MalformedInput as error:
            log(WARNING, "zkcred: this round is left out: %s", error)
            return []
        self._run.note_restored()
        whole = _parameters(base | {name: moved(base[name], mean[name]) for name in mean})
        return [(proxy, replace(result, parameters=whole)) for proxy, result in results]

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._strategy.configure_evaluate(*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._strategy.aggregate_evaluate(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._strategy.evaluate(*args, **kwargs)


def _model(parameters: Parameters) -> Model:
    """The arrays are named by their places, as Flower names them in a message."""
    return as_model(parameters_to_ndarrays(parameters))


def _arrays(model: Model) -> list[Any]:
    return [model[str(place)] for place in range(len(model))]


def _parameters(model: Model) -> Parameters:
    return ndarrays_to_parameters(_arrays(model))
