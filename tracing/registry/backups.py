"""Back a registry up into one file, restore it, and reconcile it with what it has forgotten."""

import re
import secrets
import shutil
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from tracing import records
from tracing.budget import format_budget
from tracing.registry.refusals import screen
from tracing.registry.release import Release
from tracing.registry.status import verify
from tracing.registry.store import DATABASE, FILES, KEY, RUNS, Store
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.outputs import staged, sync

# Every file that a registry is made of. A backup holds these alone, so it cannot write elsewhere.
_MEMBER = re.compile(
    rf"""{re.escape(KEY)} | {re.escape(DATABASE)}
    | {FILES}/[0-9a-f]{{64}}\.(safetensors|layout)
    | {RUNS}/[0-9a-f]{{64}}/(base|moments)-[0-9]+\.safetensors""",
    re.VERBOSE,
)
_PIECE = 1 << 20


def write_backup(store: Store, path: Path, overwrite: bool) -> str:
    """Check the registry, copy one state of it into a zip archive, and return that state's head."""
    store.require_outside(path)
    with staged(path, overwrite=overwrite, private=True) as draft:
        verify(store.folder)
        snapshot = draft.with_name(f"{draft.name}.sqlite")
        with store.reading() as log:
            log.copy_to(snapshot)
            head = log.head().hex()
        # A file is in place before the record that names it, so these include all that it needs.
        with zipfile.ZipFile(draft, "w") as archive:
            for name, source in _open_files(store.folder, snapshot):
                with archive.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member, _PIECE)
    return head


def _open_files(folder: Path, database: Path) -> Iterator[tuple[str, BinaryIO]]:
    """Each file, with its name in the backup."""
    sources = {DATABASE: database, KEY: folder / KEY} | _members(folder, folder / FILES)
    for name, path in sources.items():
        with path.open("rb") as source:
            yield name, source
    for run in sorted((folder / RUNS).glob("*")):
        with ExitStack() as stack:
            yield from _open_run(folder, run, stack).items()


def _open_run(folder: Path, run: Path, stack: ExitStack) -> dict[str, BinaryIO]:
    """A federation may be adding and deleting files, so open all of one state before copying."""
    while True:
        members = _members(folder, run)
        try:
            files = {name: stack.enter_context(path.open("rb")) for name, path in members.items()}
            if members == _members(folder, run):
                return dict(files)
        except FileNotFoundError:
            if members == _members(folder, run):
                raise


def _members(folder: Path, part: Path) -> dict[str, Path]:
    named = {path.relative_to(folder).as_posix(): path for path in sorted(part.glob("*"))}
    return {name: path for name, path in named.items() if _MEMBER.fullmatch(name)}


def restore_backup(path: Path, folder: Path, published: bytes) -> None:
    """Unpack and check a backup. If it lacks the `published` head, log that it was rolled back."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MalformedInput(f"{folder} already exists; restore into a new or empty folder")
    with _filling(folder) as draft:
        _unpack(path, draft)
        try:
            verify(draft)
        except MalformedInput as error:
            fault = str(error).replace(str(draft.resolve()), str(folder))
            raise MalformedInput(f"{path} is not a whole backup: {fault}") from error
        store = Store(draft)
        with store.reading() as log:
            rolled_back = store.bookmark.notice(log, published)
            if not rolled_back:  # the log stays as it is, so a trial restore harms no original
                store.bookmark.advance(log)
        if rolled_back:
            with store.writing(published):  # which logs the rollback
                pass


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Like `staged`, but an empty folder, which may be a link or a mount, stays where it is."""
    home = folder / "restored" if folder.exists() else folder
    with staged(home, private=True) as draft:
        yield draft
    if home != folder:
        folder.chmod(0o700)
        # The database comes last, since it is what makes the folder a registry.
        for entry in sorted(home.iterdir(), key=lambda each: each.name == DATABASE):
            entry.rename(folder / entry.name)
        home.rmdir()
        sync(folder)


def _unpack(path: Path, folder: Path) -> None:
    folder.mkdir(0o700)
    (folder / FILES).mkdir(0o700)
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                plain = member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1
                if not (plain and _MEMBER.fullmatch(member.filename)):
                    raise zipfile.BadZipFile(f"it holds {member.filename!r}")
                target = folder / member.filename
                for parent in reversed(target.relative_to(folder).parents[:-1]):
                    (folder / parent).mkdir(0o700, exist_ok=True)
                target.touch(0o600)
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, _PIECE)
    except (zipfile.BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise MalformedInput(
            f"{path} is damaged, or is not a file that `zkcred backup` wrote ({error})"
        ) from error


def reconcile(
    store: Store, releases: Sequence[Release], keep: Collection[str], spent: Fraction | None
) -> list[str]:
    """End a rollback, and return the releases that give leads only because of it."""
    _screen_remade(store, releases, keep)
    with store.writing() as log:
        doubts = store.doubts(log)
        if not doubts.rollbacks:
            raise MalformedInput(
                "this registry knows of no rollback, so there is nothing to reconcile; "
                "to end a release's certificates, see `zkcred demote`"
            )
        known = max(log.spent(), *(Fraction(each.spent) for each in doubts.rollbacks))
        if spent is None and not all(each.all_known for each in doubts.rollbacks):
            raise MalformedInput(
                f"this machine knows of {format_budget(known)} of the budget as spent, but not "
                "whether that is all; give --spent, as `zkcred status` last showed it or higher"
            )
        demoted = [
            release.name
            for release in log.all(records.Released)
            if release.name not in keep and (release.certifies_rounds or not release.leads_only)
        ]
        for name in demoted:
            log.append(records.Demoted(name, None, "rollback"))
        total = max(known, spent or known)
        log.append(records.Reconciled(format_budget(total), secrets.token_hex(32)))
    return demoted


def _screen_remade(store: Store, releases: Sequence[Release], keep: Collection[str]) -> None:
    """A lost release that is made again may have had copies before the bases that precede it."""
    with store.reading() as log:
        last = log.last(records.Reconciled)
        rollbacks = [n for n in log.numbered(records.RolledBack) if last is None or n > last[0]]
        numbered = log.numbered(records.Released).items()
        new = {terms.name for number, terms in numbered if rollbacks and number > rollbacks[0]}
    made = [release for release in releases if release.name in new]
    for position, earlier in enumerate(made):
        later = [release for release in made[position + 1 :] if release.name in keep]
        with suppress(UnsupportedModel):  # the refusal has logged whose marks it found
            screen(store, later, earlier.base, refusal="{release}")
