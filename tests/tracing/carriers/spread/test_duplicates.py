import ml_dtypes
import numpy as np
import pytest

from tests.registries import small_model
from tests.tracing.carriers.spread.subjects import INNER, Subject, network
from zkcred.errors import UnsupportedModel

ENCODER = ["layers.1.weight", "layers.2.weight"]


def with_decoder():
    base = small_model()
    return base | {f"decoder.{index}": base[name].T.copy() for index, name in enumerate(ENCODER)}


def test_a_transpose_stays_tied_and_either_half_is_traced():
    subject = Subject(with_decoder())
    copy = subject.copy()
    assert subject.marked == set(ENCODER)
    assert np.array_equal(copy["decoder.1"], copy[ENCODER[1]].T)
    assert subject.named({name: copy[name] for name in ENCODER}) == [0]
    assert subject.named({name: copy[name] for name in copy if "decoder" in name}) == [0]


def test_excluding_a_transpose_excludes_its_source():
    base = with_decoder()
    copy = Subject(base, exclude=["decoder.0"]).copy()
    assert all(np.array_equal(copy[name], base[name]) for name in ("decoder.0", ENCODER[0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(-1,), (1, -1)])
def test_a_flat_second_set_is_refused_at_any_offset_and_precision(dtype, shape):
    base = network()
    flat = np.concatenate([np.ones(37), *(array.ravel() for array in base.values())])
    with pytest.raises(UnsupportedModel, match="'master' holds the weights of"):
        Subject(base | {"master": flat.astype(dtype).reshape(shape)})


def test_a_long_vector_of_other_numbers_is_no_second_set():
    base = network()
    signs = np.concatenate([np.sign(base[name]).ravel() for name in INNER])
    assert Subject(base | {"signs": signs, "zeros": np.zeros_like(signs)}).marked == set(INNER)
