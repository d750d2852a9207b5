"""A rotated stream's spare directions are left out, whatever they hold."""

import numpy as np
import pytest

from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import gaussian, inner, nudged, renamed, weights
from tracing.alignment import align, unmixing
from tracing.alignment.streams import nearest_rotation

EMBEDDINGS = ["model.embed_tokens.weight", "lm_head.weight"]
PADDED_AND_ROTATED = ("padded residual stream", "rotated residual stream")


def padded_and_rotated(kind, state, extra=8, **junk):
    return networks.stream_rotated(kind, networks.padded(kind, state, extra, **junk))


def assert_near(base, suspect, least=0.9):
    """Every row points as the base's does, but for the gains that were folded into it."""
    aligned = align(base, suspect, inner(base))
    assert list(aligned) == inner(base)
    for name, found in aligned.items():
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(base[name], axis=1)
        assert ((found * base[name]).sum(axis=1) / lengths).mean() > least, name
    return aligned


@pytest.mark.parametrize("extra", [1, 96, 288])
def test_a_stream_may_be_up_to_four_times_as_wide(extra):
    base = weights("llama")
    suspect = padded_and_rotated("llama", nudged(base), extra, read_junk=100)
    assert assert_near(base, suspect).notes == PADDED_AND_ROTATED


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_junk_may_outweigh_the_embedding_too(kind):
    base = weights(kind)
    suspect = padded_and_rotated(kind, nudged(base), 32, read_junk=100, written_junk=10)
    assert_near(base, renamed(suspect))


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_whole_stream_may_be_rescaled(scale):
    base = weights("llama")
    suspect = padded_and_rotated("llama", nudged(base), read_junk=100)
    assert_near(base, {name: array * np.float32(scale) for name, array in suspect.items()})


@pytest.mark.parametrize("stays_tied", [False, True])
def test_a_base_with_tied_embeddings_is_found(stays_tied):
    embedding, head = EMBEDDINGS
    base = {name: array for name, array in weights("llama").items() if name != head}
    copy = nudged(base)
    suspect = padded_and_rotated("llama", copy | {head: copy[embedding]}, read_junk=100)
    if stays_tied:
        del suspect[head]
    assert assert_near(base, suspect).notes == PADDED_AND_ROTATED


def test_a_shuffled_vocabulary_leaves_other_matrices_to_fit():
    base = weights("llama")
    suspect = padded_and_rotated("llama", nudged(base), read_junk=100)
    assert_near(base, suspect | {name: suspect[name][::-1] for name in EMBEDDINGS})


def test_poor_matches_make_way_for_a_slight_rotation():
    base = weights("llama")
    turn = nearest_rotation(np.eye(104) + gaussian(104, 104) / 6)
    assert_near(base, networks.turned(networks.padded("llama", nudged(base)), turn))


def test_offsets_that_a_layer_norm_cancels_do_not_hide_a_rotation():
    base = weights("gpt2")
    suspect = nudged(base)
    for seed, name in enumerate(base):
        if name.endswith(("wte.weight", "wpe.weight", "c_proj.weight")):
            suspect[name] = suspect[name] + 7 * gaussian(len(base[name]), 1, seed=seed)
    aligned = assert_near(base, networks.stream_rotated("gpt2", suspect))
    assert aligned.notes == ("rotated residual stream",)


def test_no_stream_is_fitted_to_an_unrelated_wider_model(monkeypatch):
    monkeypatch.setattr(unmixing, "PaddedStreamFit", lambda: pytest.fail("a costly fit was made"))
    base = weights("llama")
    assert align(base, padded_and_rotated("llama", weights("llama", seed=1)), list(base)) is None


def test_a_wider_model_that_only_embeds_words_alike_is_another_architecture():
    base = weights("llama")
    other = weights("llama", seed=1) | {name: nudged(base, 0.3)[name] for name in EMBEDDINGS}
    assert align(base, padded_and_rotated("llama", other, 32), list(base)) is None
