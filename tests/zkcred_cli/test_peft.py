"""Adapters that PEFT itself saves, loads and merges, through the command line."""

import json
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import tracing
from tests.registries import seeded_registry
from zkcred.arrays import as_model
from zkcred_cli.main import main


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 300}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=2)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=4, vocab_size=300)
    return transformers.GPT2LMHeadModel(config)


def resnet():
    config = transformers.ResNetConfig(hidden_sizes=[64, 96], depths=[2, 2], layer_type="basic")
    return transformers.ResNetModel(config)


KINDS = {
    "per-layer ranks": (
        llama,
        {
            "target_modules": "all-linear",
            "lora_alpha": 4,
            "use_rslora": True,
            "rank_pattern": {"down_proj": 4},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 12},
        },
    ),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "up_proj", "q_proj", "o_proj"]}),
    "transposed": (gpt2, {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "convolutions": (resnet, {"target_modules": r".*layer\.\d\.convolution", "lora_alpha": 16}),
}


def run(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    registry = seeded_registry(tmp_path / "reg")
    registry.enroll_many(["alice", "bob"])
    return registry


def save(build, **settings):
    torch.manual_seed(0)
    parent = build()
    parent.save_pretrained("parent")
    tuned = peft.get_peft_model(deepcopy(parent), peft.LoraConfig(**settings))
    for name, factor in tuned.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(factor, std=0.03)
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    return parent


@pytest.mark.parametrize("kind", KINDS)
def test_an_issued_adapter_loads_in_peft_and_is_traced_and_judged_merged(registry, kind):
    build, settings = KINDS[kind]
    parent = save(build, **settings)
    run("release", "reg", "adapter", "--name", "v1", "--parent", "parent", "--colluders", 4)
    run("issue", "reg", "v1", "--to", "bob", "-o", "copy")
    merged = peft.PeftModel.from_pretrained(parent, "copy").merge_and_unload()
    merged.save_pretrained("merged")

    release, expected = registry.get_release("v1"), as_model(merged.state_dict())
    with tracing.open_model("copy") as copy:
        for name, tensor in release.carrier("spread").merged(copy, release.parent).items():
            np.testing.assert_allclose(tensor, expected[name], atol=1e-6)
    for suspect in ("copy", "merged"):
        finding = json.loads(run("trace", "reg", suspect, "--json").stdout)
        assert [entry["name"] for entry in finding["accused"]] == ["bob"]
        assert finding["readings"][0]["coverage"]["fit"] > 0.95
    run("evidence", "reg", finding["case"], "-o", "evidence")
    judge = "judge", "evidence", "--suspect", "merged", "--head", registry.head()
    assert "bob" in run(*judge, "--parent", "parent").stdout


def test_an_adapter_without_its_parent_is_refused_by_name():
    save(llama, target_modules="all-linear")
    assert "as --parent" in run("release", "reg", "adapter", "--name", "v1", status=2).stderr


@pytest.mark.parametrize("setting", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_a_variant_of_lora_is_refused_by_name(setting):
    save(llama, target_modules="all-linear", **setting)
    refusal = run("release", "reg", "adapter", "--name", "v1", "--parent", "parent", status=2)
    assert next(iter(setting)) in refusal.stderr


def test_an_audit_of_an_adapter_merges_it_and_shows_what_strength_buys():
    save(llama, target_modules="all-linear")
    options = "--parent", "parent", "--colluders", 2, "--capacity", 10, "--strength", 0.25
    audit = json.loads(run("audit", "adapter", *options, "--json").stdout)
    named = {each["attack"]: each["named"] for each in audit["outcomes"]}
    assert (named["change of basis"], named["merged"], named["merged average of 3"]) == (1, 1, 3)
    half, _, double = audit["strengths"]
    assert double["change"] == pytest.approx(4 * half["change"], rel=0.05)
    assert double["outcome"]["weakest"] > half["outcome"]["weakest"] + 3
