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
    # The scores rest on 435 pairs of rows, and the limits are three standard errors of those.
    measured = scores.mean(), scores.std(), kstest(scores, "norm").statistic, np.abs(scores).max()
    normal = np.abs(np.subtract(measured, (0, 1, 0, 0))) < (0.15, 0.1, 0.08, 5)
    assert normal.all() != plain_average, measured
