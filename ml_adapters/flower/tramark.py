"""TraMark as a Flower strategy: FedAvg's sampling and metrics, with masked aggregation."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from ml_adapters.flower import protocol
from ml_adapters.flower.gate import Copy, Gate
from ml_adapters.flower.traced_run import private_registry
from tracing import Registry
from tracing.federation.aggregators import weight_of
from tracing.federation.tensors import conformed
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

if TYPE_CHECKING:
    from ml_adapters.pytorch.tramark import TraMark


class TraMarkStrategy(FedAvg):
    """Nodes log in against `registry`, and each gets `server`'s model for its name.

    `options` are FedAvg's. The weights are the server's own, so `start` ignores `initial_arrays`.
    """

    def __init__(self, server: "TraMark", registry: Registry | PathLike, **options: Any) -> None:
        super().__init__(**options)
        self.server, self.registry = server, private_registry(registry)
        self._gate: Gate | None = None

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **options: Any,
    ) -> Result:
        """Train, then hand out the final copies."""
        server = self.server
        self._gate = gate = Gate(
            grid, self.registry, lambda client, _: Copy(server.dispatch(client), recorded=False)
        )
        arrays = protocol.to_record(server.base)
        result = super().start(gate, arrays, num_rounds, timeout, *args, **options)
        gate.require_training(folded=bool(result.arrays))
        recorded = server.finish() is not None
        gate.hand_out(lambda client: Copy(server.dispatch(client), recorded=recorded), timeout)
        return result

    def _construct_messages(self, *args: Any) -> Iterable[Message]:
        if self._gate is None:
            raise MalformedInput("TraMarkStrategy marks models only in its own start(); call that")
        return super()._construct_messages(*args)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        gate = cast(Gate, self._gate)
        models, weights, contents = {}, {}, []
        for reply in self._check_and_log_replies(replies, is_train=True)[0]:
            client = gate.clients[reply.metadata.src_node_id]
            [arrays] = reply.content.array_records.values()
            [metrics] = reply.content.metric_records.values()
            try:
                weight = weight_of(client, {client: cast(float, metrics[self.weighted_by_key])})
                models[client] = conformed(protocol.to_model(arrays), self.server.base)
            except MalformedInput as error:
                gate.leave_out(reply.metadata.src_node_id, error)
                continue
            weights[client] = weight
            contents.append(reply.content)
        if not models:
            return None, None
        self.server.fold(models, weights)
        averages = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        return protocol.to_record(self.server.base), averages
