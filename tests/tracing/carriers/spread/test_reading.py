import numpy as np
import pytest

from tests.tracing.carriers.spread.subjects import INNER, Subject, changed, network, standard
from tracing import attacks

ALL_NAMED = ("average of 2", "average of 8", "average of 32", "int4 average of 8")


@pytest.mark.parametrize("attack", attacks.data_free(), ids=lambda attack: attack.name)
def test_each_data_free_attack_names_colluders_and_nobody_else(attack):
    subject = standard()
    members = list(range(100, 100 + attack.colluders))
    named = subject.named(dict(attack.leak([subject.embed(slot).model for slot in members])))
    assert named
    assert set(named) <= set(members)
    assert named == members or attack.name not in ALL_NAMED


def test_a_copy_reads_as_its_signs():
    subject = standard()
    readout = subject.carrier.read(subject.copy())
    assert np.abs(readout.values - subject.signs()).max() < 0.15
    assert readout.coverage.read == pytest.approx(sum(subject.base[n].size for n in INNER), 1e-4)
    assert readout.coverage.fit > 0.98


@pytest.mark.parametrize("change", [dict, attacks.rescaled])
def test_the_base_is_wholly_erased_even_under_rounding_errors(change):
    readout = standard().carrier.read(change(standard().base))
    assert np.isnan(readout.values).all()
    assert readout.coverage.fit == pytest.approx(1)


@pytest.mark.parametrize("attack", attacks.data_free(1)[1:], ids=lambda attack: attack.name)
def test_no_treatment_of_the_base_names_anyone(attack):
    assert standard().named(attack.leak([standard().base] * attack.colluders)) == []


def test_unrelated_weights_fit_poorly_and_another_architecture_not_at_all():
    subject = standard()
    assert subject.carrier.read(network(seed=1)).coverage.fit < 0.05
    assert subject.named(network(seed=1)) == []
    other = {"w": np.random.default_rng(0).standard_normal((200, 333), np.float32)}
    assert subject.carrier.read(other) is None


def test_flipped_and_wildly_rescaled_channels_are_undone():
    subject, rng = standard(), np.random.default_rng(0)

    def flip(weights):
        rows = rng.choice([-1, 1], len(weights))
        columns = rng.choice([-1, 1], weights.shape[1])
        return np.einsum("ij...,i,j->ij...", weights, rows, columns).astype(np.float32)

    leak = attacks.rescaled(changed(subject.copy(), flip), most=1000)
    assert np.abs(subject.carrier.read(leak).values - subject.signs()).max() < 0.15


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_are_erasures(axis):
    subject, rng = standard(), np.random.default_rng(0)

    def damage(weights):
        weights.swapaxes(0, axis)[weights.shape[axis] // 4 :] = np.nan
        weights[rng.random(weights.shape) < 0.01] = np.inf
        return weights

    leak = changed(subject.copy(), damage)
    coverage = subject.carrier.read(leak).coverage
    assert coverage.read / coverage.total == pytest.approx(0.25, abs=0.01)
    assert subject.named(leak) == [0]


def test_one_tensor_is_enough():
    subject = standard()
    assert subject.named({INNER[0]: subject.copy()[INNER[0]]}) == [0]


def test_rounding_noise_is_read_better_than_gaussian_noise_of_its_size():
    subject, rng = Subject(network(), strength=0.1), np.random.default_rng(0)
    copy = subject.copy()

    def error(draw):
        def add(weights):
            sizes = weights.std(tuple(range(1, weights.ndim)), keepdims=True)
            return (weights + 0.1 * sizes * draw(weights.shape)).astype(np.float32)

        return np.var(subject.carrier.read(changed(copy, add)).values - subject.signs())

    uniform = error(lambda shape: rng.uniform(-(3**0.5), 3**0.5, shape))
    assert uniform < 0.65 * error(rng.standard_normal)
