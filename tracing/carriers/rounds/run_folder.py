"""A run's folder: the newest base, a few older ones, and the aggregator's moments.

A round begins when its base's file appears, so a crash leaves either the old round or the new.
"""

import math
from pathlib import Path

from tracing.formats import Layout, open_stored, write_model
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest
from zkcred.outputs import staged, sync

KEPT = 10  # bases besides the first, which the release holds

_DIGEST = "zkcred-digest"


class RunFolder:
    def __init__(self, folder: Path, first: Model) -> None:
        self._folder, self._first = folder, first

    def rounds(self) -> list[int]:
        """The rounds whose bases are kept, in order. The last is the current round."""
        return [1, *self._numbers("base")]

    def base(self, number: int) -> Model:
        return self._first if number == 1 else self._open("base", number)

    def bases(self, *, every: bool = False) -> dict[int, Model]:
        """The few bases that a suspect is read against, even while another process folds."""
        while True:
            rounds = self.rounds()
            try:
                return {
                    number: self.base(number) for number in (rounds if every else _thinned(rounds))
                }
            except (OSError, MalformedInput):
                if rounds == self.rounds():
                    raise

    def moments(self, number: int) -> dict[str, Array]:
        """What the aggregator knew when round `number` began."""
        known = [each for each in self._numbers("moments") if each <= number]
        stored = self._open("moments", known[-1]) if known else {}
        # Views would keep the file mapped, and Windows could not delete it after the round.
        return {name: array.copy() for name, array in stored.items()}

    def append(self, number: int, base: Model, moments: Model, *, recent: int = 0) -> None:
        """Begin round `number`, and keep the `recent` bases before it besides the usual few.

        Without `moments`, the last ones stay in force.
        """
        if not self._folder.is_dir():
            self._folder.mkdir(0o700, parents=True)
            for parent in self._folder.parents[:2]:
                sync(parent)
        self._path("moments", number).unlink(missing_ok=True)  # a crash may have left them too
        for kind, model in (("moments", moments), ("base", base)):
            if model:
                metadata = {_DIGEST: digest(model).hex()}
                layout = Layout(format="safetensors", suffix=".safetensors", metadata=metadata)
                with staged(self._path(kind, number), private=True) as draft:
                    write_model(model, layout, draft)
        for stale in self._numbers("moments")[:-1]:
            self._path("moments", stale).unlink()
        older = [each for each in self.rounds() if each <= number - recent]
        for redundant in set(older).difference(_thinned(older)):
            self._path("base", redundant).unlink()

    def verify(self) -> None:
        for kind in ("base", "moments"):
            for number in self._numbers(kind):
                try:
                    self._open(kind, number)
                except (OSError, MalformedInput):
                    if self._path(kind, number).exists():  # else a later round has replaced it
                        raise

    def _path(self, kind: str, number: int) -> Path:
        return self._folder / f"{kind}-{number}.safetensors"

    def _open(self, kind: str, number: int) -> Model:
        """Refuses a file that has changed. Those of format 1 hold no digest to check."""
        path = self._path(kind, number)
        model = open_stored(path)
        expected = model.layout.metadata.get(_DIGEST)
        if expected and digest(model).hex() != expected:
            raise MalformedInput(f"the registry is damaged: {path} has changed; restore a backup")
        return model

    def _numbers(self, kind: str) -> list[int]:
        files = self._folder.glob(f"{kind}-*.safetensors")
        labels = (path.stem.partition("-")[2] for path in files)
        return sorted(int(label) for label in labels if label.isdecimal())


def _thinned(rounds: list[int]) -> list[int]:
    kept: list[int] = []
    for number in rounds:
        kept.append(number)
        if len(kept) > KEPT + 1:
            kept.remove(_most_redundant(kept))
    return kept


def _most_redundant(rounds: list[int]) -> int:
    """The round whose neighbours lie closest, given that training slows like a square root."""
    triples = zip(rounds, rounds[1:], rounds[2:], strict=False)
    return min((math.sqrt(after) - math.sqrt(before), own) for before, own, after in triples)[1]
