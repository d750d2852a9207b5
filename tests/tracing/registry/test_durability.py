"""Kills, a full disk and concurrent processes leave no unrecorded copy and no uncharged finding."""

import os
import random
import resource
import signal
import time
import traceback
from fractions import Fraction

import pytest

import tracing
import zkcred
from tests.registries import names, seeded_registry, small_model
from tracing import attacks

REFUSED = 3


class Office:
    """A registry with one release, and one numbered job of each kind to run on it."""

    def __init__(self, folder, **options):
        self.path, self.out = folder / "registry", folder / "out"
        self.out.mkdir(parents=True)
        registry = seeded_registry(self.path, **options)
        registry.enroll_many(["leaker", *(f"client {number}" for number in range(64))])
        self.leak = registry.release(small_model(), name="v1").issue("leaker")

    def enroll(self, number):
        tracing.Registry.open(self.path).enroll_many(f"{number}/{each}" for each in range(10))

    def release(self, number):
        model = {"only": small_model(number + 1, width=128 + number)["layers.1.weight"]}
        tracing.Registry.open(self.path).release(model, name=f"r{number}")

    def issue(self, number):
        name = f"client {number}"
        release = tracing.Registry.open(self.path).get_release("v1")
        release.save(name, self.out / f"{name}.safetensors")

    def trace(self, number):
        suspect = attacks.noisy(self.leak, 0.01, number)
        finding = tracing.Registry.open(self.path).trace(suspect, budget="1e-6")
        (self.out / f"{finding.case}.shown").touch()

    def audit(self):
        registry = tracing.Registry.open(self.path)
        registry.verify()
        status = registry.status()
        assert (status.recipients - 65) % 10 == 0
        assert Fraction(status.spent) == Fraction(len(status.cases), 10**6)
        assert {path.stem for path in self.out.glob("*.shown")} <= {c.case for c in status.cases}
        with registry._store.reading() as log:
            for path in self.out.rglob("*.safetensors"):  # drafts in hidden folders too
                assert log.was_issued("v1", log.recipient(path.stem).slot)
            for path in self.out.glob("*.safetensors"):
                with tracing.open_model(path) as copy:
                    assert log.recipient(path.stem).slot in log.holders(zkcred.digest(copy).hex())
        return status


def start(job, *arguments):
    if child := os.fork():
        return child
    status = 0
    try:
        job(*arguments)
    except (OSError, zkcred.BudgetSpent):
        status = REFUSED
    except BaseException:
        traceback.print_exc()
        status = 1
    os._exit(status)


def finish(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("kind", ["enroll", "release", "issue", "trace"])
def test_fifty_kills_at_random_moments_leave_the_registry_whole(tmp_path, kind):
    office, moments = Office(tmp_path), random.Random(kind)
    job = getattr(office, kind)
    job(0)  # so that no child spends its life loading kernels
    began = time.perf_counter()
    assert finish(start(job, 1)) == 0
    duration, kills, number = time.perf_counter() - began, 0, 2
    while kills < 50:
        if number == 64:
            office.audit()
            office, number = Office(tmp_path / str(kills) / str(moments.random())), 0
        child = start(getattr(office, kind), number)
        time.sleep(moments.uniform(0, duration))
        os.kill(child, signal.SIGKILL)
        outcome = finish(child)
        assert outcome in (0, -signal.SIGKILL)
        kills, number = kills + (outcome != 0), number + 1
        duration *= 1.02 if outcome else 0.9  # keeps the kills spread over the whole job
    office.audit()
    assert names(tracing.Registry.open(office.path).trace(office.leak).accused) == ["leaker"]


@pytest.mark.parametrize("kind", ["enroll", "release", "issue", "trace"])
def test_a_full_disk_is_refused_and_leaves_nothing_behind(tmp_path, kind):
    office = Office(tmp_path)
    job = getattr(office, kind)
    job(0)

    def with_room(size, number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        job(number)

    sizes = [0, 512, 4096, 20_000, 40_000, 60_000, 300_000, 10**7]
    outcomes = [finish(start(with_room, size, number)) for number, size in enumerate(sizes, 1)]
    assert (outcomes[0], outcomes[-1], set(outcomes)) == (REFUSED, 0, {0, REFUSED})
    office.audit()
    assert not list(tmp_path.rglob(".partial-*"))


def test_eight_processes_at_once_lose_nothing_and_never_overspend(tmp_path):
    office = Office(tmp_path, total_budget=6e-6)
    office.trace(8)

    def everything(number):
        for job in (office.enroll, office.release, office.issue, office.trace):
            job(number)

    outcomes = [finish(child) for child in [start(everything, number) for number in range(8)]]
    assert sorted(outcomes) == [0] * 5 + [REFUSED] * 3
    status = office.audit()
    assert (status.recipients, len(status.releases), status.spent) == (65 + 80, 9, "6e-6")
    assert status.releases[0].issued == 9


def test_a_write_is_fully_synced_whatever_the_folder_is_called(tmp_path):
    registry = seeded_registry(tmp_path / "50%25 é?mode=ro#")
    registry.enroll("alice")
    with registry._store.writing() as log:
        assert (log._value("PRAGMA synchronous"), log._value("PRAGMA fullfsync")) == (3, 1)
