"""`Federation`: dispatch marked copies, fold the replies into a clean base, hand out the end."""

import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from tracing.carriers.interface import Plan
from tracing.carriers.rounds.carrier import RoundsCarrier, fit
from tracing.carriers.spread.survey import survey
from tracing.codes import default_scheme
from tracing.federation.aggregators import Aggregator, FedAvg, weight_of
from tracing.federation.delivery import Delivery
from tracing.federation.tensors import completed, conformed, moved
from tracing.planner import plan_scheme
from tracing.registry.names import clean_name, name_key
from tracing.registry.registry import Registry
from tracing.registry.release import Release
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest

# Short on purpose. Training echoes a little of every client's mark into the base, and the echo's
# pull on an innocent's score grows with the square root of the length.
_SCHEME = default_scheme(1024, 4)


class _Terms(msgspec.Struct, frozen=True):
    """What a run fixes at its start, besides the marks."""

    aggregator: Aggregator
    colluders: int


class Federation:
    """One training run. It lives in the registry, so `open` resumes it after a crash.

    Its rounds are the release "NAME-rounds", which gives leads. Its end is the release "NAME".
    """

    def __init__(self, registry: Registry, name: str, release: Release) -> None:
        self.registry, self.name, self._release = registry, name, release
        self._settings = release.carrier_terms("rounds").settings
        self._terms = msgspec.convert(self._settings["run"], _Terms)
        self._carrier = cast(RoundsCarrier, release.carrier("rounds"))
        self._round = self._carrier.current()
        self._final = _find(registry, name)
        self._lock = threading.RLock()

    @classmethod
    def create(
        cls,
        registry: Registry,
        state: ModelLike,
        *,
        name: str,
        aggregator: Aggregator | None = None,
        colluders: int = 8,
        capacity: int | None = None,
        exclude: str | Iterable[str] = (),
        trained_on: str | Iterable[str] = (),
    ) -> "Federation":
        """Start from `state`, by default with FedAvg. The rest is as for `Registry.release`."""
        name, aggregator = clean_name(name), aggregator or FedAvg()
        if not isinstance(aggregator, Aggregator):
            raise MalformedInput("the aggregator must be FedAvg(), FedAdam() or Median()")
        if _find(registry, _rounds_name(name)) or _find(registry, name):
            raise MalformedInput(
                f"the name {name!r} is taken; choose another, or resume with Federation.open"
            )
        exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        capacity = registry.choose_capacity(capacity)
        # A model too small for the final code is refused now, and not after the training.
        survey(as_model(state), plan_scheme(capacity, colluders).length, exclude)
        run = msgspec.to_builtins(_Terms(aggregator, colluders))
        release = registry.release(
            state,
            name=_rounds_name(name),
            capacity=capacity,
            trained_on=trained_on,
            plans=[Plan("rounds", _SCHEME, partial(fit, exclude=exclude, run=run))],
            leads_only=True,
        )
        return cls(registry, name, release)

    @classmethod
    def open(cls, registry: Registry, name: str) -> "Federation":
        """Resume in the round that was last begun. Copies that were out can still be folded."""
        release = _find(registry, _rounds_name(name))
        if release is None:
            raise MalformedInput(
                f"there is no federation {name!r}; start it with Federation.create"
            )
        return cls(registry, clean_name(name), release)

    @classmethod
    def resume(
        cls, registry: Registry, state: ModelLike, *, name: str, **options: Any
    ) -> "Federation":
        """`create` the run, or `open` it if it was begun: what a script that may restart needs."""
        if _find(registry, _rounds_name(name)) is None:
            return cls.create(registry, state, name=name, **options)
        federation = cls.open(registry, name)
        federation._require_running()
        conformed(state, federation._round.base)
        return federation

    def __repr__(self) -> str:
        return f"<Federation {self.name!r}: {'finished' if self._final else f'round {self.round}'}>"

    @property
    def round(self) -> int:
        """The number of the round in progress, from 1."""
        return self._round.number

    @property
    def finished(self) -> bool:
        return self._final is not None

    @property
    def base(self) -> dict[str, Array]:
        """The unmarked model, for the server's own use. Whoever gets it can leak it untraced."""
        return {name: tensor.copy() for name, tensor in self._round.base.items()}

    def admit(self, client: str) -> None:
        """Raise what `dispatch` would for a client that is unknown, revoked or one too many."""
        (self._final or self._release).admit(client)

    def dispatch(self, client: str) -> dict[str, Array]:
        """The client's copy of this round, or after `finish` its certified copy."""
        with self._lock:
            if self._final:
                return self._final.issue(client)
            self._require_running()
            round_ = self._round
        return self._release.issue(client, embedders={"rounds": lambda _, row: round_.mark(row)})

    def fold(
        self, returned: Mapping[str, ModelLike], weights: Mapping[str, float] | None = None
    ) -> list[str]:
        """Move the base by the aggregate of (returned - sent), and begin the next round.

        `weights`, such as sample counts, are equal by default. Revoked clients are left out.
        Returns those that were folded in. After an error, the round is as it was.
        """
        with self._lock:
            self._require_running()
            shares = {client: weight_of(client, weights) for client in returned}
            clients = [c for c in returned if not self.registry.recipient(c).revoked and shares[c]]
            if not clients:
                return []
            updates = (
                (self._delivery(client).subtract_copy(returned[client]), shares[client])
                for client in clients
            )
            moments = self._carrier.folder.moments(self.round)
            step, moments = self._terms.aggregator.move(updates, moments)
            base = dict(self._round.base)
            for name, change in step.items():
                base[name] = moved(base[name], change)
            # A client must not end its own certificates by blending an older copy into its reply.
            self.registry.require_unmarked(base, remember=False)
            self._begin(base, moments)
            return clients

    def advance(self, state: ModelLike) -> None:
        """Begin a round on a base that you made yourself, unless it is the current one.

        It must hold no copy's mark: build it from `base`, or from `Delivery.restore`'s models.
        Tensors that it omits stay as they are.
        """
        with self._lock:
            base = completed(state, self._round.base)
            if not all(np.array_equal(base[name], old) for name, old in self._round.base.items()):
                self._require_running()
                self.registry.require_unmarked(base)
                if number := self._carrier.recent_mark_in(base, self._round):
                    raise MalformedInput(
                        f"the new model holds the marks of round {number}'s copies, which would "
                        "point every later leak to those clients; give returned models to fold, "
                        "or pass each through Delivery.restore before averaging"
                    )
                self._begin(base, {})

    def relay(self, client: str, state: ModelLike) -> tuple[dict[str, Array], Delivery]:
        """For a framework that aggregates by itself: mark the `state` that it is about to send.

        Send the copy instead, and give the framework `delivery.restore(reply)` for the reply.
        """
        with self._lock:
            self._require_running()
            self.admit(client)
            self.advance(state)
            names = list(as_model(state))
            if self._round.marked_names.isdisjoint(names):
                raise MalformedInput(
                    "none of these tensors carries the mark, so they would leave unmarked; "
                    "send the whole model"
                )
            whole = self.dispatch(client)
            copy, unsent = {name: whole[name] for name in names}, frozenset(whole).difference(names)
            if unsent:  # a receipt is for exactly what the client got
                self._release.record_copy(self.registry.recipient(client), digest(copy))
            return copy, self._delivery(client, unsent)

    def finish(self) -> Release:
        """End the training, and release the base under a fresh key. Its copies are certified."""
        with self._lock:
            if self._final is None:
                self._require_running()
                if self.round == 1:
                    raise MalformedInput(
                        f"{self.name} has folded no reply, so it would release the initial model; "
                        "find out why replies were missing or refused, and complete a round"
                    )
                self._final = self.registry.release(
                    self._round.base,
                    name=self.name,
                    colluders=self._terms.colluders,
                    capacity=max(self._release.capacity, len(self.registry.recipients())),
                    exclude=self._settings["exclude"],
                    trained_on=self._release.terms.trained_on,
                    layout=self._release.layout,
                )
            return self._final

    def _delivery(self, client: str, unsent: frozenset[str] = frozenset()) -> Delivery:
        row = self._release.code("rounds").row(self.registry.recipient(client).slot)
        return Delivery(client, self._round, row, unsent)

    def _begin(self, base: Model, moments: Model) -> None:
        following = self._carrier.round(self.round + 1, base)  # may refuse the base too
        self._carrier.folder.append(following.number, base, moments)
        self._round = following

    def _require_running(self) -> None:
        if self._final:
            raise MalformedInput(f"{self.name} is finished; to train on, start another federation")
        if self._carrier.folder.rounds()[-1] != self.round:
            raise MalformedInput(
                f"another process has taken {self.name} past round {self.round}; open it again"
            )


def _rounds_name(name: str) -> str:
    return f"{clean_name(name)}-rounds"


def _find(registry: Registry, name: str) -> Release | None:
    releases = {name_key(each.name): each for each in registry.releases()}
    return releases.get(name_key(name))
