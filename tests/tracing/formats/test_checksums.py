import numpy as np

from tests.tracing.formats.samples import awkward_model, read
from tracing import write_model
from tracing.formats.checksums import checksum


def test_a_tensor_keeps_its_checksum_in_a_file(tmp_path):
    model = awkward_model()
    write_model(model, None, tmp_path / "a.safetensors")
    for name, tensor in read(tmp_path / "a.safetensors").items():
        assert checksum(tensor) == checksum(model[name]), name


def test_a_flipped_bit_in_any_byte_changes_it():
    data = np.zeros(2 * 4096 + 100, np.uint8)
    seen = {checksum(data)}
    for index in range(len(data)):
        flipped = data.copy()
        flipped[index] = 1 << index // 8 % 8
        seen.add(checksum(flipped))
    assert len(seen) == len(data) + 1


def test_changes_that_a_plain_sum_would_miss_change_it():
    matrix = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    others = [-matrix, matrix[::-1], matrix[:, ::-1], matrix.T, matrix.ravel(), matrix.view("i4")]
    assert len({checksum(each) for each in [matrix, *others]}) == len(others) + 1
