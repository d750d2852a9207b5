"""`Federation`: dispatch marked copies, fold the replies into a clean base, hand out the end."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any, cast

import msgspec
import numpy as np

from tracing.carriers.rounds.carrier import Round, RoundsCarrier
from tracing.federation.aggregators import Aggregator, FedAvg, Median, Updates, counted_weights
from tracing.federation.delivery import Delivery
from tracing.federation.lifecycle import final_capacity, find_release, require_latest, rounds_name
from tracing.federation.noise import NoisyMean
from tracing.federation.replies import Reply, as_reply
from tracing.federation.starting import release_rounds
from tracing.federation.sums import mean_of_sum
from tracing.federation.tensors import completed, conformed, moved, require_finite
from tracing.federation.terms import CertifiedRounds, RunTerms
from tracing.records.certified_rounds import PatternTerms
from tracing.registry.names import clean_name
from tracing.registry.registry import Registry
from tracing.registry.release import Release
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest


class Federation:
    """One training run. It lives in the registry, so `open` resumes it after a crash.

    Its rounds are the release "NAME-rounds", which gives leads unless the run certifies its
    rounds. Its end is the release "NAME".
    """

    def __init__(self, registry: Registry, name: str, release: Release) -> None:
        self.registry, self.name, self._release = registry, name, release
        self._settings = release.carrier_terms("rounds").settings
        self._terms = msgspec.convert(self._settings["run"], RunTerms)
        self._carrier = cast(RoundsCarrier, release.carrier("rounds"))
        self._final = find_release(registry, name)
        self._lock = threading.RLock()
        self._enter(self._carrier.current())

    @classmethod
    def create(
        cls,
        registry: Registry,
        state: ModelLike,
        *,
        name: str,
        aggregator: Aggregator | None = None,
        certify_rounds: bool | CertifiedRounds = False,
        stale_rounds: int = 0,
        refuse_washed_out: bool = False,
        strength: float = 1,
        colluders: int = 8,
        capacity: int | None = None,
        exclude: str | Iterable[str] = (),
        trained_on: str | Iterable[str] = (),
        parent: ModelLike | None = None,
    ) -> "Federation":
        """Start from `state`, by default with FedAvg.

        `certify_rounds` clips and adds noise, so that a round's copy is certified too. A reply may
        be `stale_rounds` late. `strength` scales the rounds' marks. The rest is as for
        `Registry.release`.
        """
        certified = CertifiedRounds() if certify_rounds is True else certify_rounds or None
        terms = RunTerms(
            aggregator or FedAvg(), colluders, certified, stale_rounds, bool(refuse_washed_out)
        )
        release = release_rounds(
            registry,
            state,
            name=name,
            terms=terms,
            strength=strength,
            capacity=capacity,
            exclude=[exclude] if isinstance(exclude, str) else list(exclude),
            trained_on=trained_on,
            parent=parent,
        )
        return cls(registry, clean_name(name), release)

    @classmethod
    def open(cls, registry: Registry, name: str) -> "Federation":
        """Resume in the round that was last begun. Copies that were out can still be folded."""
        release = find_release(registry, rounds_name(name))
        if release is None or release.kinds != ["rounds"]:
            raise MalformedInput(
                f"there is no federation {name!r}; start it with Federation.create"
            )
        return cls(registry, clean_name(name), release)

    @classmethod
    def resume(
        cls, registry: Registry, state: ModelLike, *, name: str, **options: Any
    ) -> "Federation":
        """`create` the run, or `open` it if it was begun: what a script that may restart needs."""
        if find_release(registry, rounds_name(name)) is None:
            return cls.create(registry, state, name=name, **options)
        federation = cls.open(registry, name)
        federation._require_running()
        conformed(state, federation._round.base)
        if options.get("certify_rounds") and not federation.certified_rounds:
            raise MalformedInput(f"{name} was begun without certify_rounds; start another run")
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
    def certified_rounds(self) -> CertifiedRounds | None:
        return self._terms.certified

    @property
    def base(self) -> dict[str, Array]:
        """The unmarked model, for the server's own use. Whoever gets it can leak it untraced."""
        return {name: tensor.copy() for name, tensor in self._round.base.items()}

    def admit(self, client: str) -> None:
        """Raise what `dispatch` would for a client that is unknown or revoked."""
        (self._final or self._release).admit(client)

    def dispatch(self, client: str) -> dict[str, Array]:
        """The client's copy of this round, or after `finish` its certified copy."""
        with self._lock:
            if self._final:
                return self._final.issue(client)
            self._require_running()
            recipient, delivery = self._release.admit(client), self._delivery(client, self._round)
            if delivery.pattern:
                self._release.run_log.commit_to(recipient, delivery.pattern)
        return self._release.issue(
            client, embedders={"rounds": lambda _, row: delivery.round.mark(row, delivery.pattern)}
        )

    def check(self, client: str, returned: ModelLike | Reply) -> None:
        """Raise what `fold` would raise for this one reply."""
        self._update(client, as_reply(returned))

    def fold(
        self, returned: Mapping[str, ModelLike | Reply], weights: Mapping[str, float] | None = None
    ) -> list[str]:
        """Move the base by the aggregate of (returned - sent), and begin the next round.

        `weights`, such as sample counts, are equal by default. Revoked clients are left out.
        Returns those that were folded in. After an error, the round is as it was.
        """
        with self._lock:
            self._require_running()
            shares = counted_weights(
                returned, weights, lambda c: self.registry.recipient(c).revoked
            )
            if not shares:
                return []
            updates: Updates = (
                (self._update(client, as_reply(returned[client])), share)
                for client, share in shares.items()
            )
            if noise := self._noise():
                updates = [(noise.of_updates(updates), 1)]
            self._step(updates)
            return list(shares)

    def fold_sum(self, total: ModelLike, weights: Mapping[str, float]) -> None:
        """Fold a secure sum: that of weight * `update_of(trained, copy)` over the clients.

        `weights` holds the clients that are in the sum, and so none that dropped out.
        """
        with self._lock:
            self._require_running()
            if isinstance(self._terms.aggregator, Median):
                raise MalformedInput("a sum has no median; use FedAvg() or FedAdam()")
            if self.certified_rounds and not self.certified_rounds.clip_norm:
                raise MalformedInput(
                    "a sum hides the updates' norms, so the clients must clip; start the run with "
                    "certify_rounds=CertifiedRounds(clip_norm=...)"
                )
            for client in weights:
                self.admit(client)  # a revoked client's share cannot be taken out
            noise = self._noise()
            mean = mean_of_sum(total, weights, self._round.base, noise)
            if noise is None:  # a mean within the clipping norm is harmless, whatever it holds
                base = self._round.base
                self._require_no_recent_mark({k: moved(base[k], mean[k]) for k in mean})
            self._step([(mean, 1)])

    def advance(self, state: ModelLike, *, restored: bool = False) -> None:
        """Begin a round on a base that you made yourself, unless it is the current one.

        It must hold no copy's mark: build it from `base`, or from `Delivery.restore`'s models.
        Tensors that it omits stay as they are. `restored` vouches that every reply went through
        `restore`, so that a client cannot stop the run by amplifying its own mark.
        """
        with self._lock:
            base = completed(state, self._round.base)
            if all(np.array_equal(base[name], old) for name, old in self._round.base.items()):
                return
            self._require_running()
            if self.certified_rounds:
                raise MalformedInput(
                    f"{self.name} certifies its rounds, so it must clip and add the noise itself; "
                    "give the replies to fold, and no model of your own"
                )
            self.registry.require_unmarked(base)
            if not restored:
                self._require_no_recent_mark(base)
            self._begin(base, {})

    def relay(
        self, client: str, state: ModelLike, *, restored: bool = False
    ) -> tuple[dict[str, Array], Delivery]:
        """For a framework that aggregates by itself: mark the `state` that it is about to send.

        Send the copy instead, and give the framework `delivery.restore(reply)` for the reply.
        """
        with self._lock:
            self._require_running()
            if self.certified_rounds:
                raise MalformedInput(
                    f"{self.name} certifies its rounds, so no framework may aggregate for it; "
                    "use dispatch and fold"
                )
            self.admit(client)
            self.advance(state, restored=restored)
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
            return copy, self._delivery(client, self._round, unsent)

    def finish(self, *, colluders: int | None = None) -> Release:
        """End the training, and release the base under a fresh key. Its copies are certified.

        Lower `colluders` if the roster has grown so far that the planned code no longer fits.
        """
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
                    colluders=colluders or self._terms.colluders,
                    capacity=final_capacity(self.registry, self._release.capacity),
                    exclude=self._settings["exclude"],
                    trained_on=self._release.terms.trained_on,
                    layout=self._release.layout,
                    parent=self._release.run_log.parent(),
                )
            return self._final

    def _update(self, client: str, reply: Reply) -> dict[str, Array]:
        number, allowed = reply.round, self._terms.stale_rounds
        if number is None or number == self.round:
            return self._delivery(client, self._round).subtract_copy(reply)
        if not max(1, self.round - allowed) <= number < self.round:
            remedy = "leave it out" + ("" if self.certified_rounds else ", or raise stale_rounds")
            raise MalformedInput(
                f"the model of {client!r} comes from round {number}, and this is round "
                f"{self.round}; {remedy}"
            )
        earlier = self._carrier.round(number, self._carrier.folder.base(number))
        return self._delivery(client, earlier).subtract_copy(reply)

    def _delivery(
        self, client: str, round_: Round, unsent: frozenset[str] = frozenset()
    ) -> Delivery:
        slot, pattern = self.registry.recipient(client).slot, None
        if self.certified_rounds:
            pattern = self._release.run_log.pattern_key(slot, round_.number, round_.digest)
        row = self._release.code("rounds").row(slot)
        return Delivery(client, round_, row, pattern, unsent, self._terms.refuse_washed_out)

    def _noise(self) -> NoisyMean | None:
        if not self.certified_rounds:
            return None
        tied = [site.names for site in self._round.sites]
        leakage = PatternTerms.of(self._release.terms).leakage
        return NoisyMean(self._round.base, tied, leakage, self.certified_rounds.clip_norm)

    def _step(self, updates: Updates) -> None:
        moments = self._carrier.folder.moments(self.round)
        step, moments = self._terms.aggregator.move(updates, moments)
        base = dict(self._round.base)
        for name, change in step.items():
            base[name] = moved(base[name], change)
        # A client must not end its own certificates by blending an older copy into its reply.
        self.registry.require_unmarked(base, remember=False, besides=self._release.name)
        self._begin(base, moments)

    def _begin(self, base: Model, moments: Model) -> None:
        require_finite(base, self._round.base, "the next base")
        following = self._carrier.round(self.round + 1, base)  # may refuse the base too
        keep_all = self.certified_rounds or self._carrier.marks_adapter
        recent = following.number if keep_all else self._terms.stale_rounds
        self._require_running()  # again, or these moments could replace another process's
        self._carrier.folder.append(following.number, base, moments, recent=recent)
        self._enter(following)

    def _enter(self, round_: Round) -> None:
        if self.certified_rounds and not self._final:
            self._release.run_log.begin(round_.number, round_.digest)
        self._round = round_

    def _require_no_recent_mark(self, base: Model) -> None:
        if number := self._carrier.recent_mark_in(base, self._round):
            raise MalformedInput(
                f"the new model holds the marks of round {number}'s copies, which would "
                "point every later leak to those clients; give returned models to fold, "
                "or pass each through Delivery.restore before averaging"
            )

    def _require_running(self) -> None:
        if self._final:
            raise MalformedInput(f"{self.name} is finished; to train on, start another federation")
        require_latest(self._carrier.folder, self.name, self.round)
