"""Each baseline finds its mark where it was embedded, and not in an unmarked run."""

from itertools import combinations

import numpy as np
import pytest

from benchmarks.harness import Settings
from benchmarks.support.baselines import DeepMarks, Duw, FedIPR, FedTracker, FedZKP, Waffle
from benchmarks.support.data import Dataset, Split
from benchmarks.support.federated import Schedule
from benchmarks.support.study import Method, Scale, Study, verdict
from tracing.attacks import average

CLIENTS = 3


@pytest.fixture(scope="module")
def study():
    random = np.random.default_rng(0)
    labels = np.arange(256) % 4
    inputs = random.normal(size=(4, 1, 8, 8))[labels] + random.normal(size=(256, 1, 8, 8))
    split = Split(inputs.astype(np.float32), labels)
    scale = Scale(2, Schedule(6, batch=16), steps=5, snapshots=0)
    with Study(Dataset(split, split), 0, Settings(), scale) as study:
        yield study


def trained(kind, study):
    method = kind(study, CLIENTS)
    # FedIPR's clients each pull the scales their own way, so its bits settle more slowly.
    for _ in range(3 if kind is FedIPR else 1):
        study.run(method, study.stations(CLIENTS))
    return method


@pytest.fixture(scope="module")
def unmarked(study):
    return trained(Method, study).state


@pytest.mark.parametrize("kind", [FedIPR, FedZKP, Waffle, FedTracker])
def test_a_shared_mark_is_found_only_where_it_was_embedded(kind, study, unmarked):
    method = trained(kind, study)
    assert method.mark(method.copy(0)) > 0.9
    assert method.mark(unmarked) < 0.65
    assert study.accuracy(method.copy(0)) > 90


@pytest.mark.parametrize("kind", [FedTracker, Duw, DeepMarks])
def test_each_copy_names_its_holder(kind, study):
    method = trained(kind, study)
    assert [method.named(method.copy(client)) for client in range(CLIENTS)] == [{0}, {1}, {2}]


@pytest.mark.parametrize("kind", [Duw, DeepMarks])
def test_an_unmarked_model_names_nobody(kind, study, unmarked):
    assert kind(study, CLIENTS).named(unmarked) == set()


def test_fedtracker_names_someone_even_for_an_unmarked_model(study, unmarked):
    assert len(FedTracker(study, CLIENTS).named(unmarked)) == 1


def test_deepmarks_names_both_of_an_averaged_pair(study):
    method = DeepMarks(study, CLIENTS)
    copies = [method.copy(client) for client in range(CLIENTS)]
    for pair in combinations(range(CLIENTS), 2):
        assert method.named(average([copies[client] for client in pair])) == set(pair)


@pytest.mark.parametrize(
    ("named", "traced", "framed"),
    [({0}, True, False), (set(), False, False), ({0, 2}, False, True), ({2}, False, True)],
)
def test_a_leak_is_traced_only_if_no_innocent_is_named(named, traced, framed):
    assert verdict(named, [0, 1]) == {"traced": traced, "framed": framed}
