"""The scale, feature and trigger carriers on plain arrays."""

import math
import struct

import numpy as np
import pytest

from tests.seeds import shifted_key
from tracing.carriers import feature, scale, trigger
from tracing.carriers.arithmetic import keyed_directions
from tracing.carriers.interface import Context, Observed
from tracing.codes import Code, default_scheme
from tracing.derivation import derive, keystream
from zkcred.errors import MalformedInput

KEY = shifted_key(bytes(range(32)))
CODE = Code(default_scheme(128, 3), KEY)
ROW = CODE.row(0)
SIGNS = 2.0 * ROW - 1


def test_keyed_directions_are_orthonormal_and_follow_the_spec():
    def order(label):
        draws = struct.unpack("<9Q", keystream(derive(KEY, "directions", label), 72).tobytes())
        return sorted(range(9), key=draws.__getitem__)

    signs = keystream(derive(KEY, "directions", "signs"), 9).tolist()
    expected = [
        [
            (-1) ** sign * math.sqrt(2 / 9) * math.cos(math.pi * (2 * r + 1) * (2 * c + 1) / 36)
            for sign, c in zip(signs, order("columns"), strict=True)
        ]
        for r in order("rows")[:4]
    ]
    directions = keyed_directions(KEY, 4, 9)
    np.testing.assert_allclose(directions, expected, atol=1e-12)
    np.testing.assert_allclose(directions @ directions.T, np.eye(4), atol=1e-12)


def test_another_model_is_unrelated_although_its_scales_are_much_the_same():
    def model(seed):
        rng = np.random.default_rng(seed)
        scales = rng.normal(1, 0.02, 300).astype(np.float32)
        return {"scales": scales, "weight": rng.standard_normal((300, 64), np.float32)}

    base = model(0)
    fitted = scale.fit(base, 128, ["scales"], strength=8)
    carrier = scale.ScaleCarrier(Context(base, KEY, 128, fitted))
    copy = dict(carrier.embed(base, ROW).model)
    assert carrier.read(copy).related
    assert carrier.read({"scales": copy["scales"]}).related
    assert not carrier.read(model(1)).related


def test_scales_move_by_their_strength_and_read_with_a_layer_reset_and_channels_pruned():
    rng = np.random.default_rng(0)
    sizes = {"a": (300, 1.0), "b": (200, 0.2), "c": (40, 0.3)}
    base = {
        k: (mean * rng.uniform(0.5, 1.5, size)).astype(np.float32)
        for k, (size, mean) in sizes.items()
    }
    carrier = scale.ScaleCarrier(Context(base, KEY, 128, scale.fit(base, 128, list(base))))
    copy = dict(carrier.embed(base, ROW).model)
    np.testing.assert_allclose(carrier.read(copy).values, SIGNS, atol=1e-4)
    moved = np.linalg.norm(copy["b"] - base["b"]) / np.linalg.norm(base["b"])
    assert moved == pytest.approx(scale.STRENGTH, rel=0.2)
    copy["c"], copy["a"][:30] = np.ones(40, np.float32), 0
    assert np.mean(np.sign(carrier.read(copy).values) == SIGNS) > 0.97
    assert np.isnan(carrier.read(base).values).all()


def feature_carrier():
    rng = np.random.default_rng(0)
    features, head = rng.normal(size=(128, 24)) * (np.arange(24) > 2), rng.normal(size=(5, 24))
    fitted = feature.fit(KEY, np.zeros((128, 3), np.float32), features, head)
    carrier = feature.FeatureCarrier(Context({}, KEY, 128, fitted))
    push = carrier.arrays["directions"] * carrier.settings.margin * SIGNS[:, None]
    return carrier, head, features + push, push


def test_a_feature_mark_moves_no_logit_and_no_dead_unit_and_a_gap_erases_one_position():
    carrier, head, marked, push = feature_carrier()
    assert np.abs(push @ head.T).max() < 1e-5
    assert np.abs(push[:, :3]).max() < 1e-9
    marked[5, 7] = np.nan
    expected = np.where((np.arange(128) == 5) | (np.arange(128) >= 100), np.nan, SIGNS)
    np.testing.assert_allclose(
        carrier.read_answers(marked[:100], Observed.FEATURES).values, expected, atol=1e-5
    )


@pytest.mark.parametrize("flipped", [0, 5, 40])
def test_the_margin_floors_are_met_exactly_by_the_worst_student(flipped):
    carrier, _, marked, push = feature_carrier()
    terms = (ROW - CODE.biases) / np.sqrt(CODE.biases * (1 - CODE.biases))
    student, dearest = marked.copy(), np.argsort(-np.abs(terms))[:flipped]
    student[dearest] -= 1.001 * push[dearest]
    score = np.sign(carrier.read_answers(student, Observed.FEATURES).values) @ terms / np.sqrt(128)
    certificate = carrier.certify_margins(CODE, ROW, marked, student, 1e-6)
    assert certificate.measured_floor == pytest.approx(score)
    assert score - 0.3 * flipped <= certificate.floor + 1e-9 <= score + 2e-9
    assert certificate.holds == (flipped <= 5)


def test_triggers_read_labels_and_scores_and_erase_what_is_neither_label():
    inputs = np.random.default_rng(0).random((9, 1, 20, 20))
    fitted = trigger.fit(KEY, 4, inputs=inputs, logits_of=lambda x: x[:, 0, 0, ::9], candidates=2)
    carrier, pairs = trigger.TriggerCarrier(Context({}, KEY, 4, fitted)), fitted.arrays["labels"]
    labels = np.array([pairs[0, 0], pairs[1, 1], 3 - pairs[2].sum(), np.nan])
    scores = np.r_[np.eye(3)[labels[:3].astype(int)], np.full((1, 3), np.nan)]
    for kind, answers in {Observed.LABELS: labels, Observed.SCORES: scores}.items():
        readout = carrier.read_answers(answers, kind)
        np.testing.assert_array_equal(readout.values, [-1, 1, np.nan, np.nan])
        assert (readout.coverage.read, readout.coverage.fit) == (3, 2 / 3)
    probes = carrier.probes(4, Observed.LABELS)
    assert 0 <= probes.min() < probes.max() <= 1
    assert np.abs(np.diff(probes)).max() < 0.35
    with pytest.raises(MalformedInput, match="from 1 to 4 probes"):
        carrier.probes(5, Observed.LABELS)
