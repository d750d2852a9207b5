"""Everything about a model file but its numbers: what a copy needs in order to look like it."""

from typing import Literal

import msgspec

FOLDER = "folder"


class Layout(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Specified in spec/layout.md. A field that a format has no use for stays empty."""

    version: Literal[1] = 1
    format: str  # a key of `catalogue.FORMATS`, or `FOLDER`
    suffix: str
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}  # name -> dtype, shape
    metadata: dict[str, str] = {}
    compressed: bool = False
    ties: dict[str, str] = {}  # name -> the earlier name of the same tensor
    skeleton: bytes = b""  # a checkpoint without its numbers: nesting, order and plain values
    shards: dict[str, "Shard"] = {}
    variants: dict[str, "Shard"] = {}  # files that are rounded from the marked shards
    side_files: dict[str, bytes] = {}
    left_out: tuple[str, ...] = ()  # what the original holds and no copy does
    reasons: dict[str, str] = {}  # why, for each of those

    def reason_for(self, part: str) -> str:
        """Why a part of `left_out` is, as a phrase that says what it is."""
        return self.reasons.get(part, "what cannot be copied")

    @property
    def files(self) -> set[str]:
        """The paths in a copy that is a folder."""
        return {*self.shards, *self.variants, *self.side_files} if self.format == FOLDER else set()


class Shard(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One weight file of a folder. The model calls its tensor `name` by `prefix + name`."""

    prefix: str
    layout: Layout
