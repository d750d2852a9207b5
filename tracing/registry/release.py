"""A release: one base, and the copies of it that leave the registry."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tracing import records
from tracing.budget import DEFAULT_BUDGET, parse_budget
from tracing.carriers.interface import Embedder, Embedding, Values
from tracing.codes import Code
from tracing.formats import DEFAULT_LIMITS, Layout, Limits, layout_for, write_model
from tracing.formats.writing import Writer
from tracing.models import describe, made_ahead
from tracing.progress import track
from tracing.records.keyed_release import KeyedRelease
from tracing.records.suspects import shown_name
from tracing.registry import sealing
from tracing.registry.batches import SavedCopies, save_all
from tracing.registry.log import Log, Recipient
from tracing.registry.run_log import RunLog
from tracing.registry.store import RUNS, Store
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.model_digest import digest
from zkcred.outputs import PathLike, staged

if TYPE_CHECKING:
    from tracing.carriers.seal.carrier import SealCarrier
    from tracing.carriers.spread.carrier import SpreadCarrier
    from tracing.registry.copy_drafts import CopyDraft
    from zkcred.seals import SealRequest


class Release(KeyedRelease):
    """Made by `Registry.release`, and found again by `Registry.get_release`."""

    def __init__(self, store: Store, terms: records.Released) -> None:
        state = store.folder / RUNS / terms.key_commitment if terms.leads_only else None
        key = store.release_key(terms.name, terms.base, terms.key_label)
        super().__init__(terms, key, store.model, state)
        self._store = store
        self.run_log = RunLog(store, terms, key)

    def __repr__(self) -> str:
        return f"<Release {self.name!r}: {', '.join(self.kinds)}, capacity {self.capacity}>"

    def __reduce__(self) -> tuple[type, tuple[Store, records.Released]]:
        return Release, (self._store, self.terms)  # keeps the key out of pickles

    @cached_property
    def layout(self) -> Layout | None:
        """How the base's file was laid out, if it came from a file."""
        return self._store.layout(self.terms.layout) if self.terms.layout else None

    def admit(self, name: str) -> Recipient:
        """Return the recipient, or raise what issuing to it would raise."""
        with self._store.reading() as log:
            return self._admit_unsealed(log, name)

    def issue(
        self, name: str, *, embedders: Mapping[str, Embedder] | None = None
    ) -> dict[str, Array]:
        """Return `name`'s copy, read back and recorded. It shares no memory with the base.

        `embedders` stand in for carriers that cannot mark a model without running it.
        """
        recipient = self.admit(name)
        marked, embeddings = self.mark(recipient.slot, embedders)
        specs = describe(self.base)
        arrays = made_ahead(lambda key: np.require(marked[key], None, ("C", "W")), specs)
        copy = dict(zip(track(specs, f"Marking for {recipient.name}"), arrays, strict=True))
        self._read_back(recipient, embeddings, copy)
        self.record_copy(recipient, digest(copy))
        return copy

    def save(
        self,
        name: str,
        path: PathLike,
        *,
        overwrite: bool = False,
        write: Writer = write_model,
        embedders: Mapping[str, Embedder] | None = None,
    ) -> bytes:
        """Stream `name`'s copy to `path` in the base's format, and return the copy's digest.

        The file is read again before it gets its name, and must hold exactly the marked model.
        """
        with self.drafting(name, Path(path), overwrite, embedders) as draft:
            draft.write(write)
        return draft.digest()

    @contextmanager
    def drafting(
        self, name: str, path: Path, overwrite: bool, embedders: Mapping[str, Embedder] | None
    ) -> Iterator["CopyDraft"]:
        """The steps of `save` before and after the block, which must write the draft."""
        from tracing.registry.copy_drafts import CopyDraft

        recipient = self.admit(name)
        self._store.require_outside(path)
        layout_for(path, self.layout)  # refuses a wrong suffix before anything is recorded
        files = self.layout.files if self.layout else ()
        with staged(path, overwrite=overwrite, files=files) as scratch:
            marked, embeddings = self.mark(recipient.slot, embedders)
            self.record_copy(recipient, None)  # a crash can leave the draft behind
            specs = describe(self.base)
            draft = CopyDraft(recipient.name, marked, specs, self.layout, scratch, path)
            yield draft
            written = draft.digest()
            self._read_back(recipient, embeddings, marked)
            self.record_copy(recipient, written)

    def save_all(self, folder: PathLike, *, overwrite: bool = False) -> SavedCopies:
        """`save` a copy as `folder/NAME.<ext>` for everyone but the revoked and the sealed.

        A copy that is there already is checked and kept. `overwrite` replaces anything else.
        """
        return save_all(self._store, self, Path(folder), overwrite)

    def deliver(self, name: str, path: PathLike, *, limits: Limits = DEFAULT_LIMITS) -> bytes:
        """Log a file or folder that was converted from `name`'s copy, and return its digest.

        It must still trace to `name` alone. That check is free, and changes no verdict.
        """
        from tracing.registry.conversions import checked_digest

        recipient = self.admit(name)
        converted = checked_digest(self._store, self, recipient, Path(path), limits)
        self.record_copy(recipient, converted, shown_name(Path(path)))
        return converted

    def seal(
        self,
        request: "SealRequest",
        path: PathLike,
        *,
        again: bool = False,
        overwrite: bool = False,
        embedders: Mapping[str, Embedder] | None = None,
    ) -> bytes:
        """Stream the package that answers `request` to `path`, and return its digest.

        One request always gets the same package. `again` allows one for a recipient that already
        has another package, or an unsealed copy, of this release.
        """

        def admit(log: Log) -> Recipient:
            recipient = sealing.requester(log, self._store.doubts(log), self.terms, request, again)
            return self._admit(log, recipient.name)

        self._store.require_outside(path)
        carrier = self.seal_carrier()
        with staged(path, overwrite=overwrite) as draft:
            with self._store.reading() as log:
                recipient = admit(log)
            marked, embeddings = self.mark(recipient.slot, embedders)
            with self._store.writing() as log:  # a crash can leave the draft behind
                self._log_issue(log, admit(log))
            with draft.open("wb") as file:
                row = self.row_id(recipient.slot)
                package = carrier.write_package(file, request, marked, row, self.layout)
            self._read_back(recipient, embeddings, marked)
            with self._store.writing() as log:
                admit(log)  # another process may have served this recipient meanwhile
                sealing.record_package(log, self.name, recipient.name, request, package)
        return package

    def seal_carrier(self) -> "SealCarrier":
        """Its key is not derived from the release's, which evidence of format 1 discloses."""
        from tracing.carriers.seal.carrier import SealCarrier

        if "spread" not in self.kinds:
            raise UnsupportedModel(
                f"a seal needs the spread carrier, which {self.name} lacks; "
                "seal a release that has the default mark"
            )
        key = self._store.derive("seal", self.terms.key_commitment)
        return SealCarrier(cast("SpreadCarrier", self.carrier("spread")), key)

    def _admit_unsealed(self, log: Log, name: str) -> Recipient:
        recipient = self._admit(log, name)
        sealing.require_unsealed(log, self.terms, recipient.name)
        return recipient

    def _admit(self, log: Log, name: str) -> Recipient:
        recipient = log.recipient(name)
        if recipient.revoked:
            raise MalformedInput(f"{recipient.name!r} is revoked, and gets no new copies")
        if recipient.ordinal > self.capacity and not self.terms.leads_only:
            raise MalformedInput(
                f"{self.name} has room for {self.capacity:,} recipients, and {recipient.name!r} "
                f"is number {recipient.ordinal:,}; make a release with a larger --capacity"
            )
        doubts = self._store.doubts(log)
        if doubts.is_closed(self.name):
            raise MalformedInput(
                f"{self.name} is closed, and issues no more copies; to serve {recipient.name!r}, "
                "release its model again under another name"
            )
        if doubts.demotions and doubts.is_closed(self.name, self.row_id(recipient.slot)):
            raise MalformedInput(f"{self.name} is closed to {recipient.name!r}")
        if doubts.may_lack_revocation:
            raise MalformedInput(
                "the registry was rolled back, and may have forgotten a revocation or a new key, "
                "so it issues nothing; repeat those, and then run `zkcred reconcile`"
            )
        return recipient

    def _read_back(
        self, recipient: Recipient, embeddings: dict[str, Embedding], copy: Model
    ) -> None:
        for kind, embedding in embeddings.items():
            if not self._shows(recipient.slot, embedding.read_back(copy), self.code(kind)):
                raise UnsupportedModel(
                    f"the {kind} mark of {recipient.name!r}'s copy does not read back, so the copy "
                    "was withheld; release the model with a stronger mark or another carrier"
                )

    def _shows(self, slot: int, values: Values, code: Code) -> bool:
        """Whether a readout has every bit of the row, or else enough of them to be certified."""
        if np.array_equal(np.sign(values), 2.0 * code.row(slot) - 1):
            return True
        from tracing.certificates.accusation import accuse

        budget = parse_budget(DEFAULT_BUDGET)
        hits = accuse(values, code, [slot], capacity=self.capacity, budget=budget).hits
        return [hit.tail for hit in hits] == ["positive"]

    def record_copy(self, recipient: Recipient, copy: bytes | None, converted: str = "") -> None:
        """Log that the recipient's row is issued and, if it is known, the digest of a copy."""
        with self._store.writing() as log:
            self._admit_unsealed(log, recipient.name)  # that may have changed meanwhile
            self._log_issue(log, recipient)
            if copy and recipient.slot not in log.holders(copy.hex()):
                log.append(records.Copied(self.name, recipient.name, copy.hex(), converted))

    def _log_issue(self, log: Log, recipient: Recipient) -> None:
        if not log.was_issued(self.name, recipient.slot):
            row, key = self.row_id(recipient.slot), recipient.public_key
            log.append(records.Issued(self.name, recipient.name, row, key))
