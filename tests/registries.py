"""Registries and small models whose every secret follows from a seed."""

from benchmarks.support import registries
from benchmarks.support.registries import small_model as small_model
from tests.seeds import shifted
from tracing import attacks


def seeded_registry(path, seed=0, **options):
    return registries.seeded_registry(path, shifted(seed), **options)


def retrained(model, seed=0):
    """The model as training might leave it, with any mark still in it."""
    return dict(attacks.noisy(model, 0.2, seed))


def names(entries):
    return sorted(entry.name for entry in entries)


def snapshot(folder):
    """Every file and folder under `folder`, with its bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
