"""What every server of a run shares: its releases' names, and who may go on with it."""

from tracing.carriers.rounds.run_folder import RunFolder
from tracing.registry.names import clean_name, name_key
from tracing.registry.registry import Registry
from tracing.registry.release import Release
from zkcred.errors import MalformedInput


def rounds_name(name: str) -> str:
    return f"{clean_name(name)}-rounds"


def find_release(registry: Registry, name: str) -> Release | None:
    releases = {name_key(each.name): each for each in registry.releases()}
    return releases.get(name_key(clean_name(name)))


def require_latest(folder: RunFolder, name: str, number: int) -> None:
    if folder.rounds()[-1] != number:
        raise MalformedInput(f"another process has taken {name} past round {number}; open it again")


def final_capacity(registry: Registry, planned: int) -> int:
    """The capacity that was planned or, for a roster that outgrew it, twice the roster."""
    enrolled = len(registry.recipients())
    return planned if enrolled <= planned else 2 * enrolled
