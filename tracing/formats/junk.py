"""Choose which tensors to read, in a suspect that unpacks to far more than its file's size.

A real weight has bytes of its own, which hardly compress. Junk that is cheap to add has not.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tracing.models import TensorSpec


class Origin(NamedTuple):
    """Where a tensor's numbers come from."""

    place: Hashable  # equal for tensors that are one and the same
    stored: int  # how many of the file's bytes hold it
    tidy: bool = True  # False if it begins or ends where no library would put a tensor
    source: Hashable = None  # equal for tensors that give one run of bytes in different shapes


def worth_reading(unpacked: Mapping[str, int], origins: Sequence[Origin], budget: int) -> set[str]:
    """The likeliest tensors that unpack to `budget` bytes in all, each under its first name."""
    first: dict[Hashable, tuple[bool, float, str]] = {}
    taken: set[Hashable] = set()
    for (name, size), origin in zip(unpacked.items(), origins, strict=True):
        has_own_bytes = origin.tidy and origin.source not in taken
        if origin.tidy and origin.source is not None:
            taken.add(origin.source)
        first.setdefault(origin.place, (not has_own_bytes, size / max(origin.stored, 1), name))
    kept = set()
    for *_, name in sorted(first.values(), key=lambda rank: rank[:2]):
        if unpacked[name] <= budget:
            budget -= unpacked[name]
            kept.add(name)
    return kept


def origins_of_spans(spans: Sequence[tuple[int, int]], specs: Iterable[TensorSpec]) -> list[Origin]:
    """For a format whose tensors lie end to end from byte 0, each from its start to its end."""
    ends = {0, *(end for start, end in spans if start < end)}
    starts = {max(ends), *(start for start, end in spans if start < end)}
    return [
        Origin((start, spec), end - start, start in ends and end in starts, (start, end))
        for (start, end), spec in zip(spans, specs, strict=True)
    ]
