"""`Traced`: any Flower strategy, with logins, marked rounds and a certified hand-out."""

import inspect
from collections.abc import Callable, Collection, Iterable
from logging import INFO
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common.logger import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from ml_adapters.flower import protocol
from ml_adapters.flower.gate import Copy, Gate
from tracing import Federation, Registry
from zkcred.arrays import Model
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike


class Traced(Strategy):
    """Wrap it outermost: `strategy` sees only nodes that logged in, and only unmarked models.

    `name` is the final release's, by default "flower-RUN_ID"; a run that finds its name unfinished
    resumes from the stored base. `unmarked` lists the keys of ArrayRecords that hold no model.
    `options` go to `Federation.create`.
    """

    def __init__(
        self,
        strategy: Strategy,
        registry: Registry | PathLike,
        *,
        name: str | None = None,
        unmarked: Collection[str] = (),
        **options: Any,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise MalformedInput(
                "Traced wraps a flwr.serverapp.strategy.Strategy; port a flwr.server one first"
            )
        self.strategy, self.registry = strategy, private_registry(registry)
        self._name, self._options = name, options
        self._unmarked = {unmarked} if isinstance(unmarked, str) else set(unmarked)
        self._asked: list[Message] = []
        self._gate: Gate | None = None
        self.federation: Federation | None = None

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
        self._gate = None
        gate, federation = self._join(grid, initial_arrays)
        base = federation.base
        arrays = protocol.to_record({name: base[name] for name in initial_arrays})
        result = self.strategy.start(
            grid=gate,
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
        gate, federation = self._join(grid, arrays)
        gate.require_training()
        federation.advance(protocol.to_model(arrays))
        release = federation.finish()
        gate.hand_out(lambda who: Copy(release.issue(who)), timeout)

    # Only a loop of the user's own comes through these four.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        gate, _ = self._join(grid, arrays)
        messages = self.strategy.configure_train(server_round, arrays, config, gate)
        self._asked = gate.outgoing(messages)
        return self._asked

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, self._restored(replies))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        gate, _ = self._join(grid, arrays)
        messages = self.strategy.configure_evaluate(server_round, arrays, config, gate)
        self._asked = gate.outgoing(messages)
        return self._asked

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, self._restored(replies))

    def summary(self) -> None:
        self.strategy.summary()

    def _restored(self, replies: Iterable[Message]) -> list[Message]:
        if self._gate is None:
            raise MalformedInput("nothing was sent yet; call configure_train first")
        return self._gate.incoming(replies, self._asked)

    def _join(self, grid: Grid, arrays: ArrayRecord) -> tuple[Gate, Federation]:
        self._require_outermost()
        if self._gate is None or self.federation is None:
            name = self._name or f"flower-{grid.run.run_id}"
            self.federation = Federation.resume(
                self.registry, protocol.to_model(arrays), name=name, **self._options
            )
            log(INFO, "zkcred: %s begins at its round %d", name, self.federation.round)
            self._gate = Gate(
                grid, self.registry, self._mark, self.federation.admit, self._unmarked
            )
            self._gate.bases.remember(self.federation.base)
        self._gate.bases.remember(protocol.to_model(arrays))
        return self._gate, self.federation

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

    def _mark(self, client: str, model: Model) -> Copy:
        copy, delivery = cast(Federation, self.federation).relay(client, model)
        return Copy(copy, delivery.restore)


def private_registry(registry: Registry | PathLike) -> Registry:
    """Open a registry, unless it lies in a Flower app, whose folder is published to every node."""
    if not isinstance(registry, Registry):
        registry = Registry.open(Path(registry).expanduser())
    for folder in registry.path.parents:
        project = folder / "pyproject.toml"
        if project.is_file() and b"[tool.flwr.app" in project.read_bytes():
            raise MalformedInput(
                f"the registry is inside the Flower app {folder}, which is bundled for every node; "
                "move the registry out of it"
            )
    return registry
