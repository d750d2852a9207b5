"""What the log holds of a run: its parent and, of certified rounds, the bases and patterns."""

from tracing import records
from tracing.derivation import derive
from tracing.registry.log import Log, Recipient
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import MalformedInput


def logged_bases(log: Log, release: records.Released) -> dict[int, str]:
    """The digest of each round's base."""
    rounds = log.all(records.RoundBegun, release=release.name)
    return {1: release.base} | {each.number: each.base for each in rounds}


class RunLog:
    def __init__(self, store: Store, release: records.Released, key: bytes) -> None:
        self._store, self._release, self._key = store, release, key
        self._issued: set[str] = set()  # commitments that this process has logged

    def begin(self, number: int, base: str) -> None:
        """Log a round before any copy of it leaves, so that a restore cannot fold one twice."""
        name = self._release.name
        with self._store.writing() as log:
            bases = logged_bases(log, self._release)
            if number > max(bases):
                log.append(records.RoundBegun(name, number, base))
            elif (number, base) != max(bases.items()):
                raise MalformedInput(
                    f"the log has {name} in round {max(bases)}, but that round's base is missing "
                    "or has changed; restore the registry from a backup"
                )

    def parent(self) -> Model | None:
        """The public model that the run was started with, for its final release."""
        return self._store.model(self._release.parent) if self._release.parent else None

    def pattern_key(self, slot: int, number: int, base: str) -> bytes:
        """It derives from the release's key, so no key that evidence opens gives it away."""
        return derive(self._key, "pattern", slot, number, base)

    def commit_to(self, recipient: Recipient, pattern: bytes) -> None:
        """Log the key of a pattern that is about to leave, so that a judge can check it."""
        commitment = records.commit(pattern)
        if commitment not in self._issued:
            with self._store.writing() as log:
                log.append(records.Patterned(self._release.name, recipient.name, commitment))
            self._issued.add(commitment)
