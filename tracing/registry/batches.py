"""Every recipient's copy in one folder. A batch that is run again writes only what is missing."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from tracing import records
from tracing.carriers.interface import Embedder
from tracing.formats import open_stored, write_model
from tracing.formats.writing import is_as_written
from tracing.models import describe
from tracing.progress import track
from tracing.registry.names import file_stem
from tracing.registry.sealing import holders_of_base
from tracing.registry.store import Store
from zkcred.errors import MalformedInput, ZkcredError
from zkcred.model_digest import digest
from zkcred.outputs import require_free
from zkcred.scratch import remove_leftovers
from zkcred.threads import sharing_pool, usable_cores

if TYPE_CHECKING:
    from tracing.carriers.spread.carrier import SpreadCarrier
    from tracing.registry.copy_drafts import CopyDraft
    from tracing.registry.release import Release

_MOST_HELD = 1 << 30  # bytes, by all the copies that are being written
_TINY_TENSOR = 1 << 15  # mean bytes, under which threads only wait for the interpreter's lock
_TENSORS_HELD = 4  # by each: one that is being written, and the next with its two sources
_MOST_OPEN = 200  # descriptors, of the 256 that macOS allows a process


class SavedCopies(NamedTuple):
    """Each recipient's path."""

    written: dict[str, Path]
    kept: dict[str, Path]  # these were there already


def save_all(store: Store, release: "Release", folder: Path, overwrite: bool) -> SavedCopies:
    """Refuses before the first copy is written if any would be refused."""
    with store.reading() as log:
        sealed = holders_of_base(log, records.Sealed, release.terms)
        served = (each for each in log.recipients() if not each.revoked)
        names = [recipient.name for recipient in served if recipient.name not in sealed]
        copies = log.all(records.Copied, release=release.name)
    if not names:
        raise MalformedInput(
            "there is nobody to issue to but the revoked and the sealed; see `zkcred enroll`"
        )
    release.admit(names[-1])  # the last to be enrolled is the first not to fit
    store.require_outside(folder)
    folder.mkdir(parents=True, exist_ok=True)
    remove_leftovers(folder)

    logged = {(copy.name, copy.digest) for copy in copies if not copy.converted}
    suffix = release.layout.suffix if release.layout else ".safetensors"
    files = release.layout.files if release.layout else ()
    saved = SavedCopies({}, {})
    for name in track(names, "Checking"):
        path = folder / (file_stem(name) + suffix)
        if path.exists() and (name, _digest_if_whole(release, path)) in logged:
            saved.kept[name] = path
        elif path.exists() and not overwrite:
            raise MalformedInput(
                f"{path} already exists, and is not the copy of {release.name} for {name!r}; "
                "choose another folder, or pass --force to replace it"
            )
        else:
            require_free(path, overwrite=overwrite, files=files)
            saved.written[name] = path
    with _shared_work(store, release, len(saved.written), folder) as embedders:
        _save_side_by_side(release, saved.written, overwrite, embedders)
    return saved


@contextmanager
def _shared_work(
    store: Store, release: "Release", copies: int, out: Path
) -> Iterator[dict[str, Embedder]]:
    """Embedders that make the same copies as the release's carriers, but sooner."""
    from tracing.carriers.spread.extremes import choosing_embedder, is_worth_storing

    # A later carrier marks what the earlier ones made, which differs from copy to copy.
    if release.kinds[0] == "spread":
        carrier = cast("SpreadCarrier", release.carrier("spread"))
        if is_worth_storing(carrier, copies, store.folder, out):
            with choosing_embedder(carrier, store.folder) as embed:
                yield {"spread": embed}
            return
    yield {}


def _save_side_by_side(
    release: "Release", paths: dict[str, Path], overwrite: bool, embedders: dict[str, Embedder]
) -> None:
    """Threads only write drafts. This one logs them and gives them their names, in order."""
    width = _copies_at_once(release)
    under_way: deque[ExitStack] = deque()
    with sharing_pool(width, usable_cores() // width) as pool, ExitStack() as unfinished:

        def begin(name: str, path: Path) -> ExitStack:
            steps = unfinished.enter_context(ExitStack())
            draft = steps.enter_context(release.drafting(name, path, overwrite, embedders))
            steps.enter_context(_written_in(pool, draft))
            return steps

        for name, path in track(paths.items(), "Issuing"):
            under_way.append(begin(name, path))
            if len(under_way) == width:
                under_way.popleft().close()
        for steps in under_way:
            steps.close()


def _copies_at_once(release: "Release") -> int:
    """One for each core, as far as memory and open files allow."""
    sizes = [spec.nbytes for spec in describe(release.base).values()]
    if sum(sizes) < _TINY_TENSOR * len(sizes):
        return 1
    held = _TENSORS_HELD * max(sizes)
    shards = len(release.layout.shards) if release.layout else 0
    descriptors = 2 + 2 * max(1, shards)  # a lock, a sync, and each file with its mapping
    return max(1, min(usable_cores(), _MOST_HELD // held, _MOST_OPEN // descriptors))


@contextmanager
def _written_in(pool: ThreadPoolExecutor, draft: "CopyDraft") -> Iterator[None]:
    """However the block ends, the thread has left the draft before that is moved or removed."""
    writing = pool.submit(copy_context().run, draft.write, write_model)
    try:
        yield
        writing.result()
    finally:
        draft.cancel()
        wait([writing])


def _digest_if_whole(release: "Release", path: Path) -> str | None:
    try:
        with open_stored(path) as copy:
            return digest(copy).hex() if is_as_written(copy, release.layout) else None
    except ZkcredError:
        return None
