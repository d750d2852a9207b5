"""One Flower run as a `Federation`. Both of Flower's server APIs go through it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from logging import INFO
from pathlib import Path
from typing import Any, TypeAlias

from flwr.common.logger import log
from flwr.serverapp import Grid

from ml_adapters.flower.gate import Copy, Gate
from ml_adapters.flower.sealed_server import hand_out_sealed
from tracing import Federation, Registry
from tracing.federation import Delivery, Reply
from tracing.federation.aggregators import weight_of
from tracing.federation.lifecycle import find_release, rounds_name
from tracing.federation.replies import as_reply
from zkcred.arrays import Model, ModelLike
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

Decoder: TypeAlias = Callable[[Model], ModelLike | Reply]


class TracedRun:
    """`gate` is the grid that the app's strategy must use. `options` go to `Federation.create`."""

    def __init__(
        self,
        grid: Grid,
        registry: Registry,
        *,
        name: str | None = None,
        unmarked: Collection[str] = (),
        decode: Decoder | None = None,
        sealed: bool = False,
        **options: Any,
    ) -> None:
        self.name = name or f"flower-{grid.run.run_id}"
        self._registry, self._decode, self._options = registry, decode, options
        self._sealed = sealed
        keys = {unmarked} if isinstance(unmarked, str) else set(unmarked)
        self.gate = Gate(grid, registry, self._mark, self._admit, keys, renaming=bool(decode))
        self._federation: Federation | None = None
        self._restored_round = 0  # the last round of which the strategy got a restored reply
        self._checked: dict[str, Reply] = {}  # a certified round's replies, by client

    @property
    def federation(self) -> Federation:
        if self._federation is None:
            raise MalformedInput("the run has no model yet; give the strategy its initial one")
        return self._federation

    def stored_base(self) -> Model | None:
        """The model to go on from, if this run was begun before."""
        if find_release(self._registry, rounds_name(self.name)) is None:
            return None
        return Federation.open(self._registry, self.name).base

    def join(self, model: Model) -> Federation:
        """Start the federation from `model`, or resume it."""
        if self._federation is None:
            self._federation = Federation.resume(
                self._registry, model, name=self.name, **self._options
            )
            log(INFO, "zkcred: %s begins at its round %d", self.name, self._federation.round)
            self.gate.bases.remember(self._federation.base)
        return self._federation

    def fold(self, weights: Mapping[int, Any]) -> Model | None:
        """End a certified round with the replies of these nodes, and return the new base."""
        replies, self._checked = self._checked, {}
        shares = {}
        for node, weight in weights.items():
            client = self.gate.clients[node]
            try:
                if client not in replies:
                    raise MalformedInput("it holds none of the model's tensors")
                shares[client] = weight_of(client, {client: weight})
            except MalformedInput as error:
                self.gate.leave_out(node, error)
        folded = self.federation.fold({client: replies[client] for client in shares}, shares)
        return self.federation.base if folded else None

    def finish(self, model: Model, timeout: float | None) -> None:
        """Release `model`, and send every node its certified copy."""
        self.gate.require_training()
        federation = self.join(model)
        federation.advance(model, restored=self._restored_round == federation.round)
        release = federation.finish()
        if self._sealed:
            hand_out_sealed(self.gate, self._registry, release, timeout)
        else:
            self.gate.hand_out(lambda client: Copy(release.issue(client)), timeout)

    def note_restored(self) -> None:
        """The next model comes from replies without marks, so it need not be searched for any."""
        self._restored_round = self.federation.round

    def _admit(self, client: str) -> None:
        if self._federation:
            self._federation.admit(client)

    def _mark(self, client: str, model: Model) -> Copy:
        federation = self.join(model)
        if federation.certified_rounds:
            federation.advance(model)  # refuses any model but the base
            return Copy(federation.dispatch(client), partial(self._check, client, federation.round))
        restored = self._restored_round == federation.round
        copy, delivery = federation.relay(client, model, restored=restored)
        return Copy(copy, partial(self._restore, delivery))

    def _restore(self, delivery: Delivery, arrays: Model) -> Model:
        restored = delivery.restore(self._decoded(arrays))
        self.note_restored()
        return restored

    def _check(self, client: str, number: int, arrays: Model) -> Model:
        """Keep a reply for `fold`. The strategy gets the base, from which it can learn nothing."""
        reply = replace(self._decoded(dict(arrays)), round=number)
        self.federation.check(client, reply)
        self._checked[client] = reply
        return self.federation.base

    def _decoded(self, arrays: Model) -> Reply:
        try:
            return as_reply(self._decode(arrays) if self._decode else arrays)
        except (KeyError, ValueError, TypeError, IndexError) as error:  # one node's, so no crash
            raise MalformedInput(f"decode= failed on it with {error!r}") from error


def hand_out(
    grid: Grid,
    registry: Registry | PathLike,
    name: str,
    *,
    sealed: bool = False,
    timeout: float = 3600,
) -> list[str]:
    """Send the final copies of the finished run `name` again, for nodes that missed its end.

    Returns the clients that signed for theirs.
    """
    registry = private_registry(registry)
    if find_release(registry, name) is None and find_release(registry, rounds_name(name)):
        raise MalformedInput(f"{name} is not finished; resume it, which ends with a hand-out")
    release = registry.get_release(name)
    if release.terms.leads_only:
        raise MalformedInput(f"{name} holds a run's rounds; give the name of the run itself")

    def final_copy(client: str) -> Copy:
        return Copy(release.issue(client))

    admit = None if sealed else release.admit  # `seal` makes its own checks
    gate = Gate(grid, registry, lambda client, _: final_copy(client), admit)
    if sealed:
        return hand_out_sealed(gate, registry, release, timeout)
    return gate.hand_out(final_copy, timeout)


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


def require_plain_average(strategy: object, fedavg: type, *methods: str) -> None:
    """Certified rounds replace the strategy's aggregation, which must not be lost silently."""
    for method in methods:
        if getattr(type(strategy), method, None) is not getattr(fedavg, method):
            raise MalformedInput(
                f"{type(strategy).__name__} has its own {method}, which certified rounds cannot "
                "use; wrap FedAvg or FedProx, with aggregator=FedAdam() for a server optimiser"
            )
