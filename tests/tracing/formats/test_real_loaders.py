"""A copy loads in its base's own library, behaves as the base does, and is traced from there."""

import json

import diffusers
import peft
import pytest
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules

from tests.registries import names, seeded_registry
from tests.tracing.formats.samples import files_in
from tracing import open_model
from zkcred import UnsupportedModel

TOKENS = torch.tensor([[2, 5, 6, 3]])
BLOCKS = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D",) * 2,
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    torch.manual_seed(0)
    cache = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", cache)
    monkeypatch.setattr(diffusers.utils.dynamic_modules_utils, "HF_MODULES_CACHE", cache)
    with torch.no_grad():
        yield


@pytest.fixture
def registry(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    return registry


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


def issued(registry, base, **options):
    with open_model(base) as model:
        registry.release(model, name="v1", colluders=3, **options)
    registry.get_release("v1").save("bob", base.with_name("bob"))
    return base.with_name("bob")


def assert_alike(found, expected):
    """Near, as a mark leaves a tiny model, and not equal, as an unmarked one would be."""
    assert 0 < torch.dist(found, expected) < 0.3 * expected.norm()


def assert_traced(registry, module):
    assert names(registry.trace(module.state_dict()).accused) == ["bob"]


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=7, num_hidden_layers=2, **sizes)
    )


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


def pipeline():
    unet = diffusers.UNet2DModel(sample_size=8, up_block_types=("UpBlock2D",) * 2, **BLOCKS)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def denoised(unet):
    return unet.float()(torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8), 1).sample


def test_a_transformer_with_shards_a_tokenizer_and_its_own_code(registry, base):
    bert().save_pretrained(base, max_shard_size="100KB")
    tokenizer().save_pretrained(base)
    (base / "own.py").write_text(
        "from transformers import BertModel\nfrom .names import NAME\n"
        "class Own(BertModel):\n    name = NAME\n"
    )
    (base / "names.py").write_text("NAME = 'own'\n")
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Own"}}
    (base / "config.json").write_text(json.dumps(config))
    copy = issued(registry, base)
    loaded, original = (
        transformers.AutoModel.from_pretrained(path, trust_remote_code=True)
        for path in (copy, base)
    )
    assert (files_in(copy), loaded.name) == (files_in(base), "own")
    assert transformers.AutoTokenizer.from_pretrained(copy)("a b").input_ids == TOKENS[0].tolist()
    assert_alike(loaded(TOKENS).pooler_output, original(TOKENS).pooler_output)
    assert_traced(registry, loaded)


def test_a_router_of_two_encoders_and_a_dense_layer(registry, base, tmp_path):
    def side(name):
        bert().save_pretrained(tmp_path / name)
        tokenizer().save_pretrained(tmp_path / name)
        return [modules.Transformer(str(tmp_path / name)), modules.Pooling(64)]

    router = modules.Router.for_query_document(side("query"), side("document"))
    parts = [router, modules.Dense(64, 32), modules.Normalize()]
    original = sentence_transformers.SentenceTransformer(modules=parts, device="cpu")
    original.save(str(base), create_model_card=False)
    loaded = sentence_transformers.SentenceTransformer(str(issued(registry, base)), device="cpu")
    for encode in ("encode_query", "encode_document"):
        assert_alike(*(torch.tensor(getattr(each, encode)("a b")) for each in (loaded, original)))
    assert_traced(registry, loaded[0].sub_modules["document"])


def test_a_pipeline_whose_component_has_its_own_code(registry, base):
    original = pipeline()
    original.save_pretrained(base)
    code = "from diffusers import UNet2DModel\nclass Own(UNet2DModel):\n    pass\n"
    (base / "unet/own_unet.py").write_text(code)
    index = json.loads((base / "model_index.json").read_text()) | {"unet": ["own_unet", "Own"]}
    (base / "model_index.json").write_text(json.dumps(index))
    copy = issued(registry, base)
    loaded = diffusers.DiffusionPipeline.from_pretrained(copy, trust_remote_code=True)
    assert type(loaded.unet).__name__ == "Own"
    assert_alike(denoised(loaded.unet), denoised(original.unet))


@pytest.mark.parametrize("variants", [(None, "fp16"), ("fp16", "bf16")])
def test_each_variant_of_a_pipeline_loads_and_is_traced(registry, base, variants):
    types = {None: torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    original = pipeline()
    expected = denoised(original.unet)
    for variant in variants:
        original.unet.to(types[variant])
        original.save_pretrained(base, variant=variant, max_shard_size="900KB")
    original.unet.half()
    original.save_pretrained(base, variant="fp16", safe_serialization=False)
    copy = issued(registry, base)
    assert files_in(copy) == [name for name in files_in(base) if not name.endswith(".bin")]
    for variant in variants:
        unet = diffusers.DiffusionPipeline.from_pretrained(copy, variant=variant).unet
        assert_alike(denoised(unet), expected)
        assert_traced(registry, unet)


def test_both_of_two_controlnets_are_copied_and_marked(registry, base):
    options = {"cross_attention_dim": 32, "conditioning_embedding_out_channels": (16, 32), **BLOCKS}
    nets = [diffusers.ControlNetModel(**options) for _ in range(2)]
    base.mkdir()
    diffusers.MultiControlNetModel(nets).save_pretrained(str(base / "controlnet"))
    index = {"controlnet": ["diffusers", "MultiControlNetModel"]}
    (base / "model_index.json").write_text(json.dumps(index))
    loaded = diffusers.MultiControlNetModel.from_pretrained(
        str(issued(registry, base) / "controlnet")
    )
    assert len(loaded.nets) == 2
    for net in loaded.nets:
        assert_traced(registry, net)


def parent():
    torch.manual_seed(1)
    return bert().eval()


def adapted(*adapters):
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(parent(), config).eval()
    for name in adapters:
        model.add_adapter(name, config)
    return model


def test_a_peft_adapter(registry, base):
    original = adapted()
    original.save_pretrained(base)
    copy = issued(registry, base, parent=parent().state_dict())
    loaded = peft.PeftModel.from_pretrained(parent(), copy)
    assert files_in(copy) == files_in(base)
    assert_alike(loaded(TOKENS).pooler_output, original(TOKENS).pooler_output)
    assert_traced(registry, loaded.merge_and_unload())


def test_two_peft_adapters_are_refused_rather_than_one_dropped(registry, base):
    adapted("second").save_pretrained(base)
    with pytest.raises(UnsupportedModel, match="release each adapter on its own"):
        issued(registry, base, parent=parent().state_dict())
