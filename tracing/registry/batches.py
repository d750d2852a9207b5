"""Every recipient's copy in one folder. A batch that is run again writes only what is missing."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tracing import records
from tracing.formats import open_stored
from tracing.formats.writing import is_as_written
from tracing.progress import track
from tracing.registry.names import file_stem
from tracing.registry.store import Store
from zkcred.errors import MalformedInput, ZkcredError
from zkcred.model_digest import digest
from zkcred.outputs import require_free
from zkcred.scratch import remove_leftovers

if TYPE_CHECKING:
    from tracing.registry.release import Release


class SavedCopies(NamedTuple):
    """Each recipient's path."""

    written: dict[str, Path]
    kept: dict[str, Path]  # these were there already


def save_all(store: Store, release: "Release", folder: Path, overwrite: bool) -> SavedCopies:
    """Refuses before the first copy is written if any would be refused."""
    with store.reading() as log:
        twins = {each.name for each in log.all(records.Released, base=release.terms.base)}
        sealed = {each.name for each in log.all(records.Sealed) if each.release in twins}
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
    for name, path in track(saved.written.items(), "Issuing"):
        release.save(name, path, overwrite=overwrite)
    return saved


def _digest_if_whole(release: "Release", path: Path) -> str | None:
    try:
        with open_stored(path) as copy:
            return digest(copy).hex() if is_as_written(copy, release.layout) else None
    except ZkcredError:
        return None
