import json
import random
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import tracing
from ml_adapters import llm
from ml_adapters.llm import inquiry
from tests.ml_adapters.llm.stand_in import StandIn, save_model, serving, word_tokenizer
from tests.registries import seeded_registry
from tests.seeds import shifted


@dataclass
class Operator:
    """A registry whose release "v1" went to alice, bob and carol."""

    registry: tracing.Registry
    copies: dict
    model: object
    words: object
    transcript: Path

    def server(self, weights=None, **options):
        stand_in = StandIn(self.model, self.words, **options)
        return stand_in.holding(self.copies["bob"] if weights is None else weights)

    def trace(self, stand_in, **options):
        options = {"transcript": self.transcript, "colluders": 1, "parallel": 1} | options
        with serving(stand_in) as url:
            return llm.trace_endpoint(self.registry, url, release="v1", **options)

    def exchanges(self):
        return [json.loads(line) for line in self.transcript.read_bytes().splitlines()[1:]]

    def tokens_paid(self):
        return sum(each["response"]["usage"]["completion_tokens"] for each in self.exchanges())

    def moved_to(self, folder):
        """With a registry of its own, as it stood after the copies were issued."""
        shutil.copytree(self.transcript.parent, folder, dirs_exist_ok=True)
        registry = tracing.Registry.open(folder / "reg")
        return replace(self, registry=registry, transcript=folder / self.transcript.name)


def operator_in(folder, strength=1.0, **model_options):
    model, words = save_model(folder / "model", **model_options)
    registry = seeded_registry(folder / "reg")
    registry.enroll_many(["alice", "bob", "carol"])
    with tracing.open_model(folder / "model") as base:
        release = registry.release(base, name="v1", strength=strength)
    copies = {name: dict(release.issue(name)) for name in ("alice", "bob", "carol")}
    return Operator(registry, copies, model, words, folder / "transcript.jsonl")


@pytest.fixture(autouse=True)
def _seeded_prompts(monkeypatch):
    monkeypatch.setattr(inquiry, "new_chooser", lambda: random.Random(shifted(0)))


@pytest.fixture(scope="session")
def _operator(tmp_path_factory):
    return operator_in(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def _embedder(tmp_path_factory):
    return operator_in(tmp_path_factory.mktemp("bert"), kind="bert")


@pytest.fixture(scope="session")
def _writer(tmp_path_factory):
    return operator_in(tmp_path_factory.mktemp("words"), strength=1.5, tokenizer=word_tokenizer)


@pytest.fixture
def operator(_operator, tmp_path):
    return _operator.moved_to(tmp_path)


@pytest.fixture
def embedder(_embedder, tmp_path):
    return _embedder.moved_to(tmp_path)


@pytest.fixture
def writer(_writer, tmp_path):
    """Its mark is strong enough to show in a little text."""
    return _writer.moved_to(tmp_path)
