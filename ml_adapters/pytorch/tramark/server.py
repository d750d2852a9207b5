"""TraMark (Xu et al., ICLR 2026): each client keeps its own version of a few of the weights.

After a warm-up of plain FedAvg, the smallest weights become the region. The server averages
everything else, and trains each client's triggers into that client's region alone.
"""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ml_adapters.pytorch.releases import ModuleRelease
from ml_adapters.pytorch.training import Device, Workbench, as_tensor, workbench
from ml_adapters.pytorch.tramark.class_triggers import ClassTriggers
from ml_adapters.pytorch.tramark.coded_triggers import CodedTriggers
from tracing.carriers.rounds.run_folder import RunFolder
from tracing.federation.aggregators import counted_weights, weighted_mean
from tracing.federation.lifecycle import require_latest
from tracing.federation.tensors import cast_like, conformed, widened
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.outputs import PathLike


class TraMark:
    """The server, with the calls of `tracing.Federation`. It starts from `module`'s weights.

    The first `warm_up` rounds go out unmarked. `region` is the share of each trainable tensor
    that holds the marks; by default, what the kind of triggers needs.

    Each round is stored as a federation's is: with coded triggers in their registry, and otherwise
    in `folder`, if that is given. With `resume`, a run that was begun goes on from there.
    """

    def __init__(
        self,
        module: nn.Module,
        triggers: ClassTriggers | CodedTriggers,
        *,
        warm_up: int,
        region: float | None = None,
        device: Device = None,
        folder: PathLike | None = None,
        resume: bool = False,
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
        self._resumed_in = 0  # that round's copies may have been sent before the restart
        self._folder: RunFolder | None = None
        if isinstance(triggers, CodedTriggers):
            if folder is not None:
                raise MalformedInput(
                    "coded triggers keep their run in the registry; give no folder"
                )
            folder = triggers.folder
        if folder is not None:
            self._folder = RunFolder(Path(folder), self.base)
            self._load(self._folder, resume)
        elif resume:
            raise MalformedInput("a run with class triggers can resume only from its folder=")
        self.region = self.region or self._region_of(self.round, self.base)

    def dispatch(self, client: str) -> dict[str, Array]:
        """The model to send to `client`, which is the same all through a round."""
        client = self._triggers.admit(client)
        if self._final:
            return dict(as_model(self._final.issue(client)))
        self._require_latest()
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
        self._require_latest()
        shares = counted_weights(returned, weights, self._triggers.revoked)
        if not shares:
            return []
        own = {}

        def replies() -> Iterator[tuple[Model, float]]:
            for client in shares:
                name = self._triggers.admit(client)
                if name not in self._sent and self.round != self._resumed_in:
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
        own = self._own | own if self.region else {}
        region = self.region or self._region_of(self.round + 1, base)
        if self._folder:
            self._folder.append(self.round + 1, base, _packed(region, own))
        self.base, self.round, self.region, self._own = base, self.round + 1, region, own
        self._sent.clear()
        return list(shares)

    def finish(self) -> ModuleRelease | None:
        """End the training, after which `dispatch` gives the final copies.

        Coded triggers return their certified release. Class triggers have none.
        """
        if isinstance(self._triggers, CodedTriggers) and not self._final:
            if self.round == 1:
                raise MalformedInput(
                    "this run has folded no reply, so it would release the initial model; "
                    "complete a round first"
                )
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

    def _load(self, folder: RunFolder, resume: bool) -> None:
        number, triggers = folder.rounds()[-1], self._triggers
        first = triggers.first_marked_base if isinstance(triggers, CodedTriggers) else None
        stored = folder.base(number) if number > 1 else first
        if stored is None:
            return
        if not resume:
            raise MalformedInput("this run was begun before; pass resume=True, or start another")
        self.base, self.round, self._resumed_in = conformed(stored, self.base), number, number
        self.region, self._own = _unpacked(folder.moments(number))

    def _require_latest(self) -> None:
        if self._folder:
            require_latest(self._folder, "this run", self.round)

    def _region_of(self, number: int, base: Model) -> dict[str, Array]:
        """The smallest weights of a round's base, or none if the warm-up is not over by then."""
        region = {}
        for name, count in self._counts.items() if number > self._warm_up else ():
            sizes = np.abs(base[name].astype(np.float32)).ravel()
            region[name] = np.sort(np.argpartition(sizes, count - 1)[:count])
        return region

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


def _packed(region: Model, own: Mapping[str, Model]) -> dict[str, Array]:
    """The region and the clients' weights in it as one model, named as spec/federation.md says."""
    packed = {f"region.{name}": places.astype(np.int64) for name, places in region.items()}
    for client, weights in own.items():
        packed |= {f"{client.encode().hex()}.{name}": values for name, values in weights.items()}
    return packed


def _unpacked(packed: Model) -> tuple[dict[str, Array], dict[str, dict[str, Array]]]:
    region: dict[str, Array] = {}
    own: dict[str, dict[str, Array]] = {}
    for key, values in packed.items():
        owner, _, name = key.partition(".")
        part = region if owner == "region" else own.setdefault(bytes.fromhex(owner).decode(), {})
        part[name] = np.array(values)
    return region, own
