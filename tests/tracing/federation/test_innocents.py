"""A smoke test of the premise that training rounds cannot certify: innocents' scores are normal."""

import numpy as np
import pytest
from scipy.stats import kstest

from benchmarks.federation.federation_innocents import innocent_scores
from benchmarks.support.data import Dataset, Split
from benchmarks.support.federated import Schedule
from examples.flower_app.spirals import task
from tests.registries import seeded_registry


@pytest.mark.parametrize("plain_average", [False, True])
def test_ten_thousand_innocents_follow_the_normal_law_unless_models_are_averaged(
    tmp_path, plain_average
):
    split = Split(*task.load_data(0, 3000))
    found = innocent_scores(
        seeded_registry(tmp_path / "registry"),
        Dataset(split, split),
        clients=30,
        trios=51,
        plain_average=plain_average,
        seed=0,
        schedule=Schedule(rounds=14, batch=32, rate=0.05),
    )
    scores = np.concatenate(list(found.values()))
    assert len(scores) >= 10_000
    # The scores rest on 435 pairs of rows, and each limit is over four standard errors of those.
    # Averaging shifts some kinds of leak far more than others, so each kind's mean is checked too.
    departures_and_limits = [
        (abs(scores.mean()), 0.22),
        (max(abs(np.mean(kind)) for kind in found.values()), 0.35),
        (abs(scores.std() - 1), 0.15),
        (kstest(scores, "norm").statistic, 0.11),
        (np.abs(scores).max(), 6),
    ]
    normal = all(departure < limit for departure, limit in departures_and_limits)
    assert normal != plain_average, departures_and_limits
