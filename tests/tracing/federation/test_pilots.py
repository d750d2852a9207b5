import numpy as np
import pytest

from tracing.carriers.rounds.pilots import PILOTS, combine, combined_precision

ROW = np.random.default_rng(0).choice([-1.0, 1.0], 1024)


def readouts(amplitudes, noise):
    marks = np.outer(amplitudes, np.concatenate([ROW, np.ones(PILOTS)]))
    return marks + np.random.default_rng(1).normal(0, noise, marks.shape)


def test_rounds_that_are_each_lost_in_the_noise_are_found_together():
    amplitudes = np.where(np.arange(300) >= 200, 0.01, 0)  # each 0.8 of a pilot's standard error
    values, _ = combine(readouts(amplitudes, 0.2))
    assert values @ ROW / np.linalg.norm(values) > 11  # the best weights give 14.3


def test_a_faint_trace_in_the_base_is_no_mark_however_clearly_it_reads():
    values, note = combine(readouts([0, 0.05, -0.08, 0.03], 0.001))
    assert np.isnan(values).all()
    assert note == "no round's mark"


def test_readouts_of_nothing_are_no_mark():
    assert np.isnan(combine(np.full((3, 1024 + PILOTS), np.nan))[0]).all()


def test_the_combined_precision_is_that_of_the_combined_values():
    rounds = readouts([0, 0.5, 0.3, 0.2], 0.05)
    precision = combined_precision(rounds, np.full(rounds.shape, 0.05**-2))
    assert precision == pytest.approx(1 / np.var(combine(rounds)[0] - ROW), rel=0.25)
