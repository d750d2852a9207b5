import math
import subprocess
import sys

import numpy as np
import pytest
from scipy import signal

from ml_adapters.gnss.episodes import Episodes
from ml_adapters.gnss.partitions import dirichlet_partition
from ml_adapters.gnss.samples import spectrograms
from ml_adapters.gnss.simulator import CLASSES, shift_receiver, simulate
from zkcred.errors import MalformedInput


def power(snapshots):
    return np.mean(np.abs(snapshots) ** 2)


def test_a_seed_fixes_the_snapshots():
    first, again, other = simulate(12, 1), simulate(12, 1), simulate(12, 2)
    assert (first.inputs.shape, first.inputs.dtype) == ((12, 4, 1024), np.complex64)
    assert np.array_equal(first.inputs, again.inputs)
    assert not np.array_equal(first.inputs, other.inputs)


def test_classes_keep_the_recordings_imbalance_unless_balanced():
    recorded = np.array([8244, 28608, 1180, 160, 2488, 1336])
    counts = np.bincount(simulate(1000, 0).labels)
    assert counts == pytest.approx(1000 * recorded / recorded.sum(), abs=4)
    assert np.bincount(simulate(60, 0, balanced=True).labels).tolist() == [10] * 6
    assert sorted(simulate(6, 0).labels) == list(range(6))


def test_a_jammer_has_the_power_asked_for_and_comes_from_one_direction():
    snapshots = simulate(30, 0, balanced=True, power_db=(20, 20)).inputs
    assert power(snapshots) == pytest.approx(101, rel=0.01)
    eigenvalues = np.linalg.eigvalsh(snapshots @ snapshots.conj().transpose(0, 2, 1) / 1024)
    assert (eigenvalues[:, 3] > 300).all()
    assert eigenvalues[:, :2] == pytest.approx(1, abs=0.2)  # beside the echo, only thermal noise


def test_each_class_has_its_signature():
    samples = simulate(600, 0, balanced=True, power_db=(30, 30))
    images = 10 ** spectrograms(samples.inputs).mean(axis=1)
    by_row = images.sum(axis=2)
    features = {
        "silence": (by_row < 0.02 * by_row.max(axis=1, keepdims=True)).mean(axis=1),
        "moves": (np.abs(np.diff(images.argmax(axis=2))) > 0).mean(axis=1),
        "wander": images.argmax(axis=2).std(axis=1),
        "width": (images > 0.05 * images.max(axis=2, keepdims=True)).mean(axis=(1, 2)),
    }

    def typical(feature, name):
        return np.median(features[feature][samples.labels == CLASSES.index(name)])

    assert typical("silence", "pulsed") > 0.4
    assert all(typical("silence", name) == 0 for name in CLASSES if name != "pulsed")
    assert typical("moves", "chirp") > 0.6 > 0.4 > typical("moves", "frequency hopper")
    assert typical("wander", "frequency hopper") > 4 > 2 > typical("wander", "modulated")
    assert typical("width", "noise") > 1.5 * typical("width", "modulated")
    assert typical("width", "multitone") > 2 * typical("width", "chirp")


@pytest.mark.parametrize(("station", "snr_db"), [(0, 5), (3, 10), (9, 20)])
def test_the_receiver_shift_adds_3_db_and_the_stations_noise(station, snr_db):
    clean = simulate(24, 0, power_db=(10, 10)).inputs
    noise = shift_receiver(clean, station, 10, seed=0) / 10 ** (3 / 20) - clean
    assert 10 * np.log10(power(clean) / power(noise)) == pytest.approx(snr_db, abs=0.1)


def test_spectrograms_agree_with_scipy():
    snapshots = simulate(70, 0).inputs
    *_, expected = signal.spectrogram(
        snapshots, window="hann", nperseg=32, noverlap=0, detrend=False, return_onesided=False
    )
    expected = np.fft.fftshift(expected, axes=2).swapaxes(2, 3)
    expected += 1e-4 * expected.mean(axis=(1, 2, 3), keepdims=True)
    assert np.allclose(spectrograms(snapshots), np.log10(expected), atol=1e-3)


def test_long_and_silent_snapshots_give_the_same_finite_shape():
    images = spectrograms(np.zeros((2, 1, 5000), np.complex64))
    assert images.shape == (2, 1, 32, 32)
    assert np.isfinite(images).all()


@pytest.mark.parametrize("concentration", [0.01, 2, math.inf])
def test_a_partition_uses_each_sample_once_and_leaves_no_station_empty(concentration):
    parts = dirichlet_partition(np.arange(300) % 3, 20, concentration, seed=0)
    assert sorted(np.concatenate(parts)) == list(range(300))
    assert min(map(len, parts)) >= 1


@pytest.mark.parametrize("concentration", [0.1, 2, math.inf])
def test_shares_of_a_class_vary_as_the_dirichlet_law_says(concentration):
    labels = np.arange(100_000) % 200
    parts = dirichlet_partition(labels, 10, concentration, seed=0)
    shares = np.array([np.bincount(labels[part], minlength=200) for part in parts]) / 500
    assert shares.var() == pytest.approx(0.09 / (10 * concentration + 1), rel=0.12)


def test_an_episode_has_distinct_classes_and_samples_and_skips_rare_classes():
    labels = np.repeat(np.arange(6), [9, 9, 9, 9, 9, 4])
    drawn = Episodes(3, 2, 3).draw(labels, 50, np.random.default_rng(0))
    assert drawn.shape == (50, 3, 5)
    assert all(len(set(episode.flat)) == 15 for episode in drawn)
    assert (labels[drawn] == labels[drawn][..., :1]).all()
    assert all(len(set(ways)) == 3 for ways in labels[drawn][..., 0])
    assert set(labels[drawn].flat) == {0, 1, 2, 3, 4}
    assert not Episodes(6, 2, 3).possible(labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(5, 0), "at least 6"),
        (lambda: shift_receiver(np.ones((1, 4, 8), complex), 3, 3, 0), "count from 0"),
        (lambda: shift_receiver(np.ones((1, 4, 32, 32)), 0, 3, 0), "before spectrograms"),
        (lambda: spectrograms(np.ones((1, 4, 1024))), "must be complex"),
        (lambda: dirichlet_partition([0, 1], 3, 1, 0), "at least one sample"),
        (lambda: dirichlet_partition([0, 1], 2, math.nan, 0), "positive"),
        (lambda: Episodes(ways=1), "two ways"),
        (lambda: Episodes().draw(np.arange(6), 1, None), "5 classes with 20 samples"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(MalformedInput, match=message):
        call()


def test_simulating_and_loading_need_no_torch():
    modules = "simulator, loaders, partitions, episodes"
    code = f"import sys; from ml_adapters.gnss import {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
