"""A server's answer becomes the tokens that its model gave, with a tokenizer like Mistral's."""

import json

import msgspec
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ml_adapters.llm.passages import Vocabulary
from ml_adapters.llm.transcripts import Exchange

PIECES = [
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    "a",
    "b",
    ",",
    "▁a",
    "▁b",
]
CONFIG = {"vocab_size": len(PIECES), "max_position_embeddings": 16}


def numbers(*pieces):
    return [PIECES.index(piece) for piece in pieces]


@pytest.fixture(scope="module")
def tokenizer_json():
    pieces = {piece: number for number, piece in enumerate(PIECES)}
    inner = Tokenizer(models.BPE(pieces, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.add_special_tokens(["<s>", "</s>"])
    return inner.to_str().encode()


@pytest.fixture(scope="module")
def vocabulary(tokenizer_json):
    return Vocabulary(tokenizer_json, transformers.LlamaConfig(**CONFIG))


def exchange(prompt, choice, **request):
    response = json.dumps({"choices": [choice]}).encode()
    return Exchange("now", "completions", prompt, request, msgspec.Raw(response))


def scored(prompt, *tokens):
    tops = [{token: -1.0, " b": -2.0} for token in tokens]
    return exchange(prompt, {"logprobs": {"tokens": tokens, "top_logprobs": tops}})


def test_a_character_is_its_own_token_and_not_the_byte_that_reads_alike(vocabulary):
    passage = vocabulary.passage(scored("a", ",", " a", "\n"), scores=True)
    assert passage.tokens == numbers("<s>", "▁a", ",", "▁a", "<0x0A>")
    assert list(passage.observed) == [2, 3, 4]
    assert [vocabulary.is_plain(token) for token in numbers(",", "<0x2C>")] == [True, False]


def test_a_character_of_several_tokens_is_passed_over(vocabulary):
    passage = vocabulary.passage(scored("é", "", "é", " a"), scores=True)
    assert passage.tokens == numbers("<s>", "▁", "<0xC3>", "<0xA9>", "<0xC3>", "<0xA9>", "▁a")
    assert list(passage.observed) == [6]


@pytest.mark.parametrize("unknown", ["token_id:999", "bytes:\\xc3", "\ufffd"])
def test_reading_ends_at_a_token_that_cannot_be_told(vocabulary, unknown):
    passage = vocabulary.passage(scored("a", "token_id:259", unknown, " a"), scores=True)
    assert passage.tokens == numbers("<s>", "▁a", "a")


def test_text_gains_no_space_after_its_prompt(vocabulary):
    passage = vocabulary.passage(exchange("a", {"text": "b a"}), scores=False)
    assert passage.tokens == numbers("<s>", "▁a", "b", "▁a")


def test_a_prompt_that_is_too_long_is_a_gap(vocabulary):
    assert not vocabulary.passage(scored("a," * 20, " a"), scores=True).observed


def test_a_model_that_also_takes_images_has_a_vocabulary(tokenizer_json):
    config = transformers.Gemma3Config(text_config=CONFIG)
    assert Vocabulary(tokenizer_json, config).longest == 16
