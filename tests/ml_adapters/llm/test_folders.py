"""A configuration comes from evidence, so it cannot make a judge build or fetch what it likes."""

import json
import math

import pytest

from ml_adapters.llm import folders
from zkcred.errors import MalformedInput


def changed_config(operator, **changes):
    settings = json.loads(operator.registry.get_release("v1").layout.side_files["config.json"])
    return folders.read_config(json.dumps(settings | changes).encode())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 10**4}, "over the limit"),
        ({"num_hidden_layers": 1000}, "far larger"),
        ({"vocab_size": 10**12}, "far larger"),
        ({"num_attention_heads": 0}, "cannot be used"),
        ({"hidden_size": "wide"}, "cannot be used"),
    ],
)
def test_a_model_far_larger_than_the_base_or_impossible_is_not_built(operator, changes, words):
    carrier = operator.registry.get_release("v1").carrier("spread")
    with (
        pytest.raises(MalformedInput, match=words),
        folders.open_network(changed_config(operator, **changes), carrier, "chat", "cpu"),
    ):
        pass


def test_settings_that_name_a_download_or_make_labels_are_dropped(operator):
    config = changed_config(operator, backbone="some/model", num_labels=1000)
    assert not hasattr(config, "backbone")
    assert config.num_labels < 1000


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_infinity_is_read_in_both_ways_that_transformers_writes_it(infinity):
    text = f'{{"model_type": "mamba2", "time_step_limit": [0.0, {infinity}]}}'
    assert list(folders.read_config(text.encode()).time_step_limit) == [0, math.inf]


@pytest.mark.parametrize(
    "text", [b"[]", b"{", b"\xff", b"[" * 10**5], ids=["list", "cut", "bytes", "deep"]
)
def test_a_configuration_must_be_a_json_object(text):
    with pytest.raises(MalformedInput, match="cannot be used"):
        folders.read_config(text)
