import struct

import numpy as np
import pytest

from ml_adapters.gnss.loaders import load_iq, load_manifest
from zkcred.errors import MalformedInput


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "día 1").mkdir()
    np.save(tmp_path / "a.npy", np.full((4, 2, 2), 1, ">f8"))
    np.save(tmp_path / "día 1" / "b.npy", np.full((4, 2, 2), 2, np.int16))

    def write(text, encoding="utf-8"):
        (tmp_path / "train.tsv").write_bytes(text.encode(encoding))
        return tmp_path / "train.tsv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "a.npy\t10\ndía 1/b.npy\t2\n",
        "\ufeffa.npy\t10\t-3 dB\r\n\r\ndía 1/b.npy\t2\t0 dB\r\n\t\t\r\n",
        'path\tclass\n"a.npy"\t 10 \n"día 1/b.npy"\t2',
        "Campaign v1.2;;\n;;\nDatei;Klasse;SNR\na.npy;10;0,5\ndía 1/b.npy;2;1,5\n",
        "file,label\na.npy,10\ndía 1/b.npy,2\n",
        "a.npy\t10\rdía 1/b.npy\t2\r",
    ],
)
def test_manifests_as_people_save_them_load_alike(manifest, text):
    samples = load_manifest(manifest(text))
    assert samples.classes == ("2", "10")
    assert samples.labels.tolist() == [1, 0]
    assert samples.inputs.dtype == np.float32
    assert samples.inputs.mean(axis=(1, 2, 3)).tolist() == [1, 2]


def test_a_title_or_class_of_absurd_length_is_read(manifest):
    digits = "9" * 5000
    samples = load_manifest(manifest(f"{digits}\na.npy\t{digits}\ndía 1/b.npy\t2"))
    assert samples.classes == ("2", digits)


def test_a_split_that_lacks_a_class_can_keep_the_labels_of_another(manifest):
    assert load_manifest(manifest("a.npy\tpulsed"), ("chirp", "pulsed")).labels.tolist() == [1]
    with pytest.raises(MalformedInput, match="line 1: the class 'tone'"):
        load_manifest(manifest("a.npy\ttone"), ("chirp", "pulsed"))


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("a.npy chirp", "utf-8", "line 1: expected a .npy file, a tab"),
        ("a.npy\tchirp\n\nlost.npy\tchirp", "utf-8", "line 3: cannot read"),
        ("lost.npy\tchirp\na.npy\tchirp", "utf-8", "line 1: cannot read"),
        ("a.np\ttone\na.npy\tchirp", "utf-8", "line 1: cannot read"),
        ("a\ttone\na.npy\tchirp", "utf-8", "line 1: cannot read"),
        ("lost\tchirp\na.npy\tchirp", "utf-8", "line 1: cannot read"),
        ("file\tsnr\tclass\na.npy\t3\tchirp", "utf-8", "line 1: column 2 is 'snr'"),
        ("path\tclass\n", "utf-8", "lists no sample"),
        ("a.npy\tchirp", "utf-16", "not UTF-8"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_line(manifest, text, encoding, message):
    with pytest.raises(MalformedInput, match=message):
        load_manifest(manifest(text, encoding))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(3), "one kind"),
        (np.zeros((4, 2, 2), complex), "one kind"),
        (np.full((4, 2, 2), np.nan), "not finite"),
        (np.array([{"pickled": 1}]), "cannot read"),
    ],
)
def test_a_sample_of_another_kind_is_refused(manifest, tmp_path, array, message):
    np.save(tmp_path / "c.npy", array)
    with pytest.raises(MalformedInput, match=message):
        load_manifest(manifest("a.npy\t0\nc.npy\t1"))


@pytest.mark.parametrize(
    ("name", "code", "zero", "scale"),
    [
        ("int8", "b", 0, 128),
        ("uint8", "B", 127.5, 128),
        ("int16", "h", 0, 32768),
        ("float32", "f", 0, 1),
    ],
)
def test_raw_iq_is_read_by_instant_then_antenna(tmp_path, name, code, zero, scale):
    path = tmp_path / "raw.bin"
    path.write_bytes(struct.pack(f"<28{code}", *range(28)))  # 7 instants of 2 antennas
    snapshots = load_iq(path, name, antennas=2, length=3)
    assert (snapshots.shape, snapshots.dtype) == ((2, 2, 3), np.complex64)
    for (snapshot, antenna, time), value in np.ndenumerate(snapshots):
        first = 4 * (3 * snapshot + time) + 2 * antenna
        assert value == complex(first - zero, first + 1 - zero) / scale
    last = load_iq(path, name, antennas=2, length=3, snapshots=slice(1, None))
    assert np.array_equal(last, snapshots[1:])


@pytest.mark.parametrize("size", [0, 16, 8194])
def test_raw_iq_that_does_not_fit_the_array_is_refused(tmp_path, size):
    (tmp_path / "raw.bin").write_bytes(bytes(size))
    with pytest.raises(MalformedInput, match="number of antennas"):
        load_iq(tmp_path / "raw.bin", "int8", antennas=4)
