"""A registry's folder: its key, its database, and the files that the log names by digest."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from blake3 import blake3

from tracing import records
from tracing.derivation import KEY_BYTES, derive
from tracing.formats import Layout, open_stored, write_model
from tracing.models import DescribedModel, describe
from tracing.progress import ticker
from tracing.registry.log import Log, create_database, damaged, transaction
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput
from zkcred.model_digest import ModelHasher, digest
from zkcred.outputs import PathLike, staged, sync, write_bytes

_DATABASE = "registry.sqlite"
_KEY = "secret.key"
_FILES = "files"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        if not (folder / _DATABASE).is_file():
            raise MalformedInput(f"{folder} is not a registry; make one with `zkcred init`")
        with self.reading() as log:
            self.created = log.created()
        self._key = self._path(_KEY).read_bytes()
        if len(self._key) != KEY_BYTES or _registry_id(self._key) != self.created.registry:
            raise damaged(folder, f"{_KEY} is not its key")
        self._models: dict[str, Model] = {}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)  # keeps the key out of pickles

    @classmethod
    def create(cls, folder: Path, total_budget: str) -> "Store":
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise MalformedInput(f"{folder} already exists; a registry needs a new or empty folder")
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        key = secrets.token_bytes(KEY_BYTES)
        write_bytes(folder / _KEY, key, private=True)
        (folder / _FILES).mkdir(0o700)
        with staged(folder / _DATABASE, private=True) as draft:
            create_database(draft, records.Created(records.FORMAT, _registry_id(key), total_budget))
        sync(folder.resolve().parent)
        return cls(folder)

    def derive(self, *labels: str | int) -> bytes:
        return derive(self._key, *labels)

    def release_key(self, name: str, base: str) -> bytes:
        return self.derive("release", name, base)

    def reading(self) -> AbstractContextManager[Log]:
        return transaction(self.folder / _DATABASE)

    def writing(self) -> AbstractContextManager[Log]:
        return transaction(self.folder / _DATABASE, write=True)

    def require_outside(self, output: PathLike) -> None:
        if Path(output).resolve().is_relative_to(self.folder):
            raise MalformedInput(f"{output} is inside the registry; write it somewhere else")

    def _path(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            raise damaged(self.folder, f"{name} is missing")
        return self.folder / name

    def model(self, name: str) -> Model:
        if name not in self._models:
            path = self._path(f"{_FILES}/{name}.safetensors")
            self._models[name] = open_stored(path)
        return self._models[name]

    def intact_model(self, name: str) -> Model:
        """Like `model`, after checking every byte against the digest."""
        if digest(self.model(name)).hex() != name:
            raise damaged(self.folder, f"{_FILES}/{name}.safetensors has changed")
        return self.model(name)

    def layout(self, name: str) -> Layout:
        packed = self._path(f"{_FILES}/{name}.layout").read_bytes()
        if blake3(packed).hexdigest() != name:
            raise damaged(self.folder, f"{_FILES}/{name}.layout has changed")
        return msgspec.msgpack.decode(packed, type=Layout)

    @contextmanager
    def drafts(self) -> Iterator["Drafts"]:
        with TemporaryDirectory(prefix=".partial-", dir=self.folder) as scratch:
            yield Drafts(Path(scratch), self.folder / _FILES)


class Drafts:
    """Files that vanish unless they are kept, so that a refusal leaves the registry unchanged."""

    def __init__(self, scratch: Path, home: Path) -> None:
        self._scratch, self._home = scratch, home

    def add_model(self, model: Model) -> str:
        draft = self._scratch / "model.safetensors"
        with digesting(model, "Storing") as (stream, hasher):
            write_model(stream, None, draft)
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

    def model(self, name: str) -> AbstractContextManager[Model]:
        return open_stored(self._scratch / f"{name}.safetensors")

    def keep(self) -> None:
        """Call before the record that names the files is committed."""
        drafts = list(self._scratch.iterdir())
        for draft in drafts:
            if not (self._home / draft.name).exists():
                draft.replace(self._home / draft.name)
        if drafts:
            sync(self._home)


@contextmanager
def digesting(
    model: Model, description: str, like: Model | None = None
) -> Iterator[tuple[Model, ModelHasher]]:
    """A view of `model` that hashes each tensor as it streams by. `like` has the same shapes."""
    hasher = ModelHasher()
    with ticker(description, len(model)) as tick:

        def fetch(name: str) -> Array:
            array = model[name]
            hasher.add(name, array)
            tick()
            return array

        yield DescribedModel(describe(model if like is None else like), fetch), hasher


def _registry_id(key: bytes) -> str:
    return derive(key, "id").hex()
