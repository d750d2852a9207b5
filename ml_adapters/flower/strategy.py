"""`Traced`: any Flower strategy, with logins, marked rounds and a certified hand-out."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from ml_adapters.flower import protocol
from ml_adapters.flower.traced_run import TracedRun, private_registry, require_plain_average
from tracing import Federation, Registry
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike


class Traced(Strategy):
    """Wrap it outermost: `strategy` sees only nodes that logged in, and only unmarked models.

    `name` is the final release's, by default "flower-RUN_ID"; a run that finds its name unfinished
    resumes from the stored base. `unmarked` lists the keys of ArrayRecords that hold no model.
    `decode` turns a reply's arrays into a model or a `Reply`. Other `options` go to
    `Federation.create`.
    """

    def __init__(self, strategy: Strategy, registry: Registry | PathLike, **options: Any) -> None:
        if not isinstance(strategy, Strategy):
            raise MalformedInput(
                "Traced wraps a flwr.serverapp.strategy.Strategy; for one from flwr.server, "
                "use TracedServerApp or TracedWorkflow"
            )
        self.strategy, self.registry = strategy, private_registry(registry)
        self._options = options
        self._asked: list[Message] = []
        self._run: TracedRun | None = None
        if options.get("certify_rounds"):
            self._require_certifiable()

    @property
    def federation(self) -> Federation | None:
        return self._run.federation if self._run else None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the strategy's own `start`, then `hand_out`. The result's arrays are unmarked."""
        self._run = None
        run = self._join(grid, initial_arrays)
        base = run.federation.base
        arrays = protocol.to_record({name: base[name] for name in initial_arrays})
        result = self._aggregating(run).start(
            grid=run.gate,
            initial_arrays=arrays,
            num_rounds=num_rounds,
            timeout=timeout,
            train_config=train_config,
            evaluate_config=evaluate_config,
            evaluate_fn=evaluate_fn,
        )
        self.hand_out(grid, result.arrays or arrays, timeout)
        return result

    def hand_out(self, grid: Grid, arrays: ArrayRecord, timeout: float = 3600) -> None:
        """Release `arrays`, and send every node its certified copy. `start` does so by itself."""
        self._join(grid, arrays).finish(protocol.to_model(arrays), timeout)

    # Only a loop of the user's own comes through these four.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        gate = self._join(grid, arrays).gate
        messages = self.strategy.configure_train(server_round, arrays, config, gate)
        self._asked = gate.outgoing(messages)
        return self._asked

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        restored = self._restored(replies)
        return self._aggregating(cast(TracedRun, self._run)).aggregate_train(server_round, restored)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        gate = self._join(grid, arrays).gate
        messages = self.strategy.configure_evaluate(server_round, arrays, config, gate)
        self._asked = gate.outgoing(messages)
        return self._asked

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, self._restored(replies))

    def summary(self) -> None:
        self.strategy.summary()

    def _aggregating(self, run: TracedRun) -> Strategy:
        if not run.federation.certified_rounds:
            return self.strategy
        self._require_certifiable()
        return _FoldingStrategy(cast(FedAvg, self.strategy), run)

    def _require_certifiable(self) -> None:
        require_plain_average(self.strategy, FedAvg, "aggregate_train", "start")

    def _restored(self, replies: Iterable[Message]) -> list[Message]:
        if self._run is None:
            raise MalformedInput("nothing was sent yet; call configure_train first")
        return self._run.gate.incoming(replies, self._asked)

    def _join(self, grid: Grid, arrays: ArrayRecord) -> TracedRun:
        self._require_outermost()
        run = self._run or TracedRun(grid, self.registry, **self._options)
        run.join(protocol.to_model(arrays))
        run.gate.bases.remember(protocol.to_model(arrays))
        self._run = run
        return run

    def _require_outermost(self) -> None:
        """A wrapper's `start` bypasses ours, and with it the release and the hand-out.

        It calls the same methods as a loop of the user's own, so only the stack tells them apart.
        """
        frame = inspect.currentframe()
        while frame is not None:
            caller = frame.f_locals.get("self")
            if isinstance(caller, Strategy) and caller is not self:
                wrapper = type(caller).__name__
                raise MalformedInput(
                    f"{wrapper} wraps Traced, so the run would end with no release; "
                    f"put Traced outermost, as in Traced({wrapper}(...), registry)"
                )
            frame = frame.f_back


class _FoldingStrategy(Strategy):
    """For certified rounds: FedAvg's sampling and metrics, and the federation's own fold."""

    def __init__(self, strategy: FedAvg, run: TracedRun) -> None:
        self._strategy, self._run = strategy, run

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        _, metrics = self._strategy.aggregate_train(server_round, replies)  # checks their form too
        weights = {
            reply.metadata.src_node_id: record[self._strategy.weighted_by_key]
            for reply in replies
            if reply.has_content()
            for record in reply.content.metric_records.values()
        }
        base = self._run.fold(weights)
        return None if base is None else protocol.to_record(base), metrics

    def configure_train(self, *args: Any, **kwargs: Any) -> Iterable[Message]:
        return self._strategy.configure_train(*args, **kwargs)

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> Iterable[Message]:
        return self._strategy.configure_evaluate(*args, **kwargs)

    def aggregate_evaluate(self, *args: Any, **kwargs: Any) -> MetricRecord | None:
        return self._strategy.aggregate_evaluate(*args, **kwargs)

    def summary(self) -> None:
        self._strategy.summary()
