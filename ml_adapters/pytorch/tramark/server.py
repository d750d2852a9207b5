"""TraMark (Xu et al., ICLR 2026): each client keeps its own version of a few of the weights.

After a warm-up of plain FedAvg, the smallest weights become the region. The server averages
everything else, and trains each client's triggers into that client's region alone.
"""

import copy
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor, nn

from ml_adapters.pytorch.releases import ModuleRelease
from ml_adapters.pytorch.training import Device, Workbench, as_tensor, workbench
from ml_adapters.pytorch.tramark.class_triggers import ClassTriggers
from ml_adapters.pytorch.tramark.coded_triggers import CodedTriggers
from tracing.federation.aggregators import weight_of, weighted_mean
from tracing.federation.tensors import cast_like, conformed, widened
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel


class TraMark:
    """The server, with the calls of `tracing.Federation`. It starts from `module`'s weights.

    The first `warm_up` rounds go out unmarked. `region` is the share of each trainable tensor
    that holds the marks; by default, what the kind of triggers needs.
    """

    def __init__(
        self,
        module: nn.Module,
        triggers: ClassTriggers | CodedTriggers,
        *,
        warm_up: int,
        region: float | None = None,
        device: Device = None,
    ) -> None:
        share = triggers.region if region is None else region
        if warm_up < 0 or not 0 < share <= 1:
            raise MalformedInput("TraMark needs a warm-up of 0 or more, and a region from 0 to 1")
        with workbench(module, device=device) as bench:
            triggers.check(bench)
            self.base = bench.state()  # its region stays as the warm-up left it
        self._counts = {
            name: count
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if parameter.requires_grad and (count := int(share * parameter.numel()))
        }
        if not self._counts:
            raise UnsupportedModel(f"a region of {share:g} holds no weight of this model; raise it")
        self.round, self.finished = 1, False
        self.region: dict[str, Array] = {}  # flat indices in C order; empty during the warm-up
        self._module, self._triggers = module, triggers
        self._warm_up, self._device = warm_up, device
        self._own: dict[str, dict[str, Array]] = {}  # each client's weights in the region
        self._sent: set[str] = set()
        self._final: ModuleRelease | None = None
        self._end_warm_up()

    def dispatch(self, client: str) -> dict[str, Array]:
        """The model to send to `client`, which is the same all through a round."""
        client = self._triggers.admit(client)
        if self._final:
            return dict(as_model(self._final.issue(client)))
        if self.region and client not in self._sent:
            held = self._model_of(client)
            with workbench(self._module, held, device=self._device, seed=self.round) as bench:
                self._triggers.inject(client, self.base, bench, self._masked(bench))
                self._own[client] = self._in_region(bench.state())
        self._sent.add(client)
        return self._model_of(client)

    def fold(
        self, returned: Mapping[str, ModelLike], weights: Mapping[str, float] | None = None
    ) -> list[str]:
        """Masked aggregation: average outside the region, and keep each client's own inside it.

        `weights`, such as sample counts, are equal by default. Returns the clients that were
        folded in. After an error, the round is as it was.
        """
        if self.finished:
            raise MalformedInput("this run is finished; to train on, start another")
        shares = {client: weight_of(client, weights) for client in returned}
        clients = [c for c in returned if shares[c] and not self._triggers.revoked(c)]
        if not clients:
            return []
        own = {}

        def replies() -> Iterator[tuple[Model, float]]:
            for client in clients:
                if (name := self._triggers.admit(client)) not in self._sent:
                    raise MalformedInput(f"{name!r} was sent no model in this round; leave it out")
                reply = conformed(returned[client], self.base)
                own[name] = self._in_region(reply)
                yield {key: widened(tensor) for key, tensor in reply.items()}, shares[client]

        means = weighted_mean(replies())
        base = {name: cast_like(mean, self.base[name]) for name, mean in means.items()}
        for name, values in self._in_region(self.base).items():
            base[name].flat[self.region[name]] = values
        if isinstance(self._triggers, CodedTriggers):
            self._triggers.registry.require_unmarked(base, remember=False)
        self.base, self.round = base, self.round + 1
        if self.region:
            self._own |= own
        self._sent.clear()
        self._end_warm_up()
        return clients

    def finish(self) -> ModuleRelease | None:
        """End the training, after which `dispatch` gives the final copies.

        Coded triggers return their certified release. Class triggers have none.
        """
        if isinstance(self._triggers, CodedTriggers) and not self._final:
            base, trained = self._settled(self._triggers), copy.deepcopy(self._module)
            trained.load_state_dict({name: as_tensor(value) for name, value in base.items()})
            self._final = self._triggers.hand_out(trained, self._device)
        if not (self.region or self._final):
            raise MalformedInput("the warm-up is not over, so copies would be unmarked; train on")
        self.finished = True
        return self._final

    def _settled(self, triggers: CodedTriggers) -> Model:
        if not self._own:
            return self.base
        teacher = {name: value.copy() for name, value in self.base.items()}
        for name, places in self.region.items():
            learnt = [widened(own[name]) for own in self._own.values()]
            teacher[name].flat[places] = np.mean(learnt, axis=0)
        with workbench(self._module, device=self._device) as bench:
            triggers.settle(self.base, teacher, bench, self._masked(bench))
            return bench.state()

    def _end_warm_up(self) -> None:
        if self.round == self._warm_up + 1:
            for name, count in self._counts.items():
                sizes = np.abs(self.base[name].astype(np.float32)).ravel()
                self.region[name] = np.sort(np.argpartition(sizes, count - 1)[:count])

    def _model_of(self, client: str) -> dict[str, Array]:
        model = {name: value.copy() for name, value in self.base.items()}
        for name, values in self._own.get(client, {}).items():
            model[name].flat[self.region[name]] = values
        return model

    def _in_region(self, model: Model) -> dict[str, Array]:
        return {name: model[name].flat[places] for name, places in self.region.items()}

    def _masked(self, bench: Workbench) -> list[Tensor]:
        """The bench's tensors that hold the region, with their gradients zeroed outside it."""
        tensors = {name: p for name, p in bench.module.named_parameters() if name in self.region}
        for name, tensor in tensors.items():
            mask = np.zeros(tensor.shape, np.float32)
            mask.flat[self.region[name]] = 1
            tensor.register_hook(bench.tensor(mask).mul)
        return list(tensors.values())
