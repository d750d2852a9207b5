"""The function carrier without a framework, on a classifier written in NumPy."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.seeds import shifted_key
from tracing.carriers.function import fitting
from tracing.carriers.function.carrier import FunctionCarrier
from tracing.carriers.function.changes import find_changes
from tracing.carriers.interface import Context, Observed

LENGTH = 96


def opened(classes, strength=0.2):
    rng = np.random.default_rng(classes)
    body, head = rng.normal(size=(12, 40)) / 3, rng.normal(size=(classes, 40)).astype(np.float32)
    base = {"w": head, "b": np.zeros(classes, np.float32)}

    def run(inputs, model=base):
        features = np.tanh(inputs @ body)
        return features, features @ model["w"].T + model["b"]

    inputs = rng.normal(size=(600, 12)).astype(np.float32)
    changes = find_changes(*run(inputs), most=LENGTH, centred=True).rotated(shifted_key(bytes(32)))
    observer = fitting.References(run, [])
    fitted = fitting.fit(changes, observer, inputs, weight="w", bias="b", strength=strength)
    carrier = FunctionCarrier(Context(base, shifted_key(bytes(32)), LENGTH, fitted))
    row = rng.integers(2, size=LENGTH, dtype=np.uint8)
    return carrier, fitted.arrays, base, row, lambda inputs, model: run(inputs, model)[1]


@pytest.mark.parametrize("classes", [4, 60])
def test_the_mark_has_the_strength_asked_for_and_reads_from_weights_and_answers(classes):
    carrier, _, base, row, logits = opened(classes)
    embedding, probes = carrier.embed(base, row), carrier.probes(600, Observed.SCORES)
    answers = logits(probes, embedding.model)
    assert np.std(answers - logits(probes, base)) == pytest.approx(0.2, rel=0.25)
    np.testing.assert_allclose(embedding.read_back(embedding.model), 2.0 * row - 1, atol=0.01)
    assert np.corrcoef(carrier.read(embedding.model).values, row)[0, 1] > 0.95
    # The ridge penalty blurs even exact answers: to 0.90, give or take 0.025, with 60 classes.
    from_answers = carrier.read_answers(answers, Observed.SCORES)
    assert np.corrcoef(from_answers.values, row)[0, 1] > {4: 0.95, 60: 0.78}[classes]


def test_a_mark_that_outweighs_the_head_is_still_read_from_it():
    carrier, _, base, row, _ = opened(4, strength=3)
    copy = carrier.embed(base, row).model
    assert np.linalg.norm(copy["w"] - base["w"]) > 2 * np.linalg.norm(base["w"])
    np.testing.assert_array_equal(carrier.read(copy).values > 0, row)


def test_reading_answers_follows_the_spec():
    carrier, arrays, base, row, logits = opened(4)
    answers = logits(carrier.probes(50, Observed.SCORES), carrier.embed(base, row).model)
    answers[3], answers[7, 2] = np.nan, np.nan
    blocks = []
    for probe in np.flatnonzero(np.isfinite(answers).any(1)):
        given = np.isfinite(answers[probe, arrays["panel.classes"][probe]])
        classes, known = arrays["panel.classes"][probe, given], arrays["panel.logits"][probe, given]
        axes, p = arrays["classes"][classes], softmax(known[:, 0] / 1.25)
        effects = np.einsum(
            "ka,afj,f->kj", axes, arrays["mixing"], arrays["panel.coordinates"][probe]
        )
        columns = np.c_[axes, known, effects, answers[probe, classes]]
        blocks.append(np.sqrt(p)[:, None] * (columns - p @ columns))
    pairs = [(block[:, 3], block[:, -1]) for block in blocks]
    slope = np.median([base @ found / (base @ base) for base, found in pairs])
    distances = [np.linalg.norm(found - slope * base) for base, found in pairs]
    weighted = [
        b * min(1, 2 * np.median(distances) / d) for b, d in zip(blocks, distances, strict=True)
    ]
    free, rest = np.hsplit(np.vstack(weighted), [4])
    x, y = np.hsplit(rest - free @ np.linalg.pinv(free) @ rest, [LENGTH])
    expected = np.linalg.solve(x.T @ x + np.sum(x**2) / LENGTH * np.eye(LENGTH), x.T @ y)[:, 0]
    readout = carrier.read_answers(answers, Observed.SCORES)
    np.testing.assert_allclose(readout.values, expected / np.sqrt(np.mean(expected**2)), atol=1e-3)
    assert (readout.coverage.read, readout.coverage.total) == (49, 50)


def test_an_api_that_lies_wildly_one_time_in_twenty_is_still_read():
    carrier, _, base, row, logits = opened(4)
    answers = logits(carrier.probes(600, Observed.SCORES), carrier.embed(base, row).model)
    answers[::20] = np.random.default_rng(0).normal(0, 100, (30, 4))
    assert np.corrcoef(carrier.read_answers(answers, Observed.SCORES).values, row)[0, 1] > 0.9


def test_label_probes_are_distinct_and_lie_on_the_bases_boundary():
    carrier, _, base, _, logits = opened(4)
    probes = carrier.probes(2048, Observed.LABELS)
    ranked = np.sort(logits(probes, base))
    assert len(np.unique(probes, axis=0)) > 2000
    assert np.max(ranked[:, -1] - ranked[:, -2]) < 0.01
    np.testing.assert_array_equal(carrier.probes(10, Observed.LABELS), probes[:10])


def test_the_base_reads_as_nothing_and_another_head_is_not_read():
    carrier, _, base, _, logits = opened(4)
    answers = logits(carrier.probes(100, Observed.SCORES), base)
    assert np.isnan(
        carrier.read_answers(softmax(answers / 2, axis=1), Observed.SCORES).values
    ).all()
    assert np.isnan(carrier.read(base).values).all()
    assert carrier.read(base | {"w": np.random.default_rng(0).normal(size=(4, 40))}) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_handful_of_answers_or_absurd_ones_do_not_break_the_reading(count):
    carrier, *_ = opened(4)
    for size in (0, 1, 1e300):
        answers = np.random.default_rng(0).normal(size=(count, 4)) * [size, size, 1e-300, 0] - 1
        readout = carrier.read_answers(answers, Observed.SCORES)
        assert readout.values.shape == (LENGTH,)
        assert 0 <= readout.coverage.fit <= 1
