"""A registry's folder: its key, its database, and the files that the log names by digest."""

import logging
import secrets
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from blake3 import blake3

from tracing import records
from tracing.derivation import KEY_BYTES, derive
from tracing.formats import Layout, open_stored, write_model
from tracing.formats.open_files import OpenFiles
from tracing.models import DescribedModel, describe
from tracing.progress import ticker
from tracing.records.doubts import KINDS, Doubts
from tracing.registry.bookmark import Bookmark
from tracing.registry.database import LogDamage, damaged, transaction
from tracing.registry.log import Log, create_database
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, ZkcredError
from zkcred.model_digest import ModelHasher, digest
from zkcred.outputs import PathLike, naming, staged, sync, write_bytes
from zkcred.scratch import remove_leftovers, scratch_folder

DATABASE = "registry.sqlite"
KEY = "secret.key"
FILES = "files"
RUNS = "runs"

_TRUSTED_FOR = 60.0  # seconds at least, after which a stored model is hashed again


@dataclass(frozen=True)
class _Checked:
    """A stored model that was found to have its digest."""

    model: Model
    stamp: tuple[int, ...]  # changes when the file is written to or replaced
    expiry: float  # a disk may also decay, which changes no stamp


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        if not (folder / DATABASE).is_file():
            raise MalformedInput(f"{folder} is not a registry; make one with `zkcred init`")
        with self.reading() as log:
            self.created = log.created()
        self._key = self._path(KEY).read_bytes()
        if len(self._key) != KEY_BYTES or _registry_id(self._key) != self.created.registry:
            raise damaged(folder, f"{KEY} is not its key")
        remove_leftovers(self.folder)
        self._files = OpenFiles(open_stored, most=8)
        self._models: dict[str, _Checked] = {}
        self._checked_head = records.EMPTY_HEAD
        self._scanned: tuple[bytes, list[int]] = records.EMPTY_HEAD, []

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)  # keeps the key out of pickles

    @classmethod
    def create(cls, folder: Path, total_budget: str) -> "Store":
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise MalformedInput(f"{folder} already exists; a registry needs a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        key = secrets.token_bytes(KEY_BYTES)
        write_bytes(folder / KEY, key, private=True)
        (folder / FILES).mkdir(0o700)
        with staged(folder / DATABASE, private=True) as draft:
            create_database(draft, records.Created(records.FORMAT, _registry_id(key), total_budget))
        sync(folder.resolve().parent)
        Bookmark(_registry_id(key)).forget()
        return cls(folder)

    def derive(self, *labels: str | int) -> bytes:
        return derive(self._key, *labels)

    def release_key(self, name: str, base: str, label: str) -> bytes:
        return self.derive("release", name, base, *([label] if label else []))

    @property
    def bookmark(self) -> Bookmark:
        return Bookmark(self.created.registry)

    def doubts(self, log: Log) -> Doubts:
        """The log's doubts, and with them a rollback that shows now and is not logged yet."""
        logged = dict(log.of_kinds(*KINDS))
        self._check_index(log, list(logged))
        noticed = self.bookmark.notice(log)
        return Doubts([*logged.values(), noticed] if noticed else logged.values())

    def _check_index(self, log: Log, indexed: list[int]) -> None:
        """A damaged index could hide a doubt, so find those records in the table itself too."""
        head, numbers = self._scanned
        after = log.number_of(head) or 0
        numbers = [number for number in numbers if number <= after] + log.scan(KINDS, after)
        if numbers != indexed:
            raise LogDamage("the index of its log has changed")
        self._scanned = log.head(), numbers

    @contextmanager
    def reading(self) -> Iterator[Log]:
        with transaction(self.folder / DATABASE) as connection:
            yield Log(connection)

    @contextmanager
    def writing(self, published: bytes | None = None) -> Iterator[Log]:
        """A write also logs an upgrade or a rollback that is due, and then moves the bookmark.

        `published` is a head that the log must have had.
        """
        with transaction(self.folder / DATABASE, write=True) as connection:
            log, bookmark = Log(connection), self.bookmark
            log.upgrade()
            if rollback := bookmark.notice(log, published):
                log.append(rollback)
            yield log
            if log.appended:
                log.commit_and_hold()
                bookmark.advance(log)
        if rollback:
            logging.getLogger("zkcred").warning(
                "This registry is older than its latest known state, so it certifies nobody until "
                "it is reconciled; see `zkcred reconcile --help`."
            )

    def check_chain(self, log: Log) -> None:
        """Check the records that this process has not checked yet, so that none is missing."""
        checked = log.number_of(self._checked_head) or 0
        for _ in log.chained("this.number > ?", checked):
            pass
        self._checked_head = log.head()

    def require_outside(self, output: PathLike) -> None:
        if Path(output).resolve().is_relative_to(self.folder):
            raise MalformedInput(f"{output} is inside the registry; write it somewhere else")

    def _path(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise damaged(self.folder, f"{name} is missing")
        return self.folder / name

    def model(self, name: str) -> Model:
        """The model with this digest. It is hashed on first use, and if it may have changed."""
        relative = f"{FILES}/{name}.safetensors"
        path, known, began = self._path(relative), self._models.get(name), time.monotonic()
        status = path.stat()
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if known and known.stamp == stamp and began < known.expiry:
            return known.model
        try:
            model = known.model if known and known.stamp == stamp else self._reopen(path)
            intact = digest(model).hex() == name
        except ZkcredError:
            intact = False
        if not intact:
            raise damaged(self.folder, f"{relative} has changed")
        # Hashing again never takes more than a twentieth of the time.
        expiry = began + max(_TRUSTED_FOR, 20 * (time.monotonic() - began))
        self._models[name] = _Checked(model, stamp, expiry)
        return model

    def _reopen(self, path: Path) -> Model:
        self._files.forget(path)
        return DescribedModel(self._files.file(path).specs, partial(self._files.fetch, path))

    def layout(self, name: str) -> Layout:
        packed = self._path(f"{FILES}/{name}.layout").read_bytes()
        if blake3(packed).hexdigest() != name:
            raise damaged(self.folder, f"{FILES}/{name}.layout has changed")
        return msgspec.msgpack.decode(packed, type=Layout)

    @contextmanager
    def drafts(self) -> Iterator["Drafts"]:
        with naming(self.folder), scratch_folder(self.folder) as scratch:
            yield Drafts(scratch, self.folder / FILES)


class Drafts:
    """Files that vanish unless they are kept, so that a refusal leaves the registry unchanged."""

    def __init__(self, scratch: Path, home: Path) -> None:
        self._scratch, self._home = scratch, home

    def add_model(self, model: Model) -> str:
        draft = self._scratch / "model.safetensors"
        hasher = ModelHasher()
        with ticker("Storing", len(model)) as tick:

            def fetch(name: str) -> Array:
                array = model[name]
                hasher.add(name, array)
                tick()
                return array

            write_model(DescribedModel(describe(model), fetch), None, draft)
        return self._settle(draft, hasher.digest().hex())

    def add_layout(self, layout: Layout) -> str:
        draft, packed = self._scratch / "model.layout", msgspec.msgpack.encode(layout)
        draft.write_bytes(packed)
        return self._settle(draft, blake3(packed).hexdigest())

    def _settle(self, draft: Path, name: str) -> str:
        draft.chmod(0o600)
        sync(draft)
        draft.replace(draft.with_stem(name))
        return name

    @contextmanager
    def model(self, name: str) -> Iterator[Model]:
        with open_stored(self._scratch / f"{name}.safetensors") as model:
            try:
                yield model
            except BaseException as error:
                # Its frames hold arrays that map the file, which Windows could then not delete.
                traceback.clear_frames(error.__traceback__)
                raise

    def keep(self) -> None:
        """Call before the record that names the files is committed."""
        drafts = list(self._scratch.iterdir())
        for draft in drafts:
            if not (self._home / draft.name).exists():
                draft.replace(self._home / draft.name)
        if drafts:
            sync(self._home)


def _registry_id(key: bytes) -> str:
    return derive(key, "id").hex()
