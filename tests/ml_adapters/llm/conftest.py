import random
from dataclasses import dataclass
from pathlib import Path

import pytest

import tracing
from ml_adapters import llm
from ml_adapters.llm import inquiry
from tests.ml_adapters.llm.stand_in import StandIn, save_model, serving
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


def operator_of(kind, tmp_path):
    model, words = save_model(tmp_path / "model", kind)
    registry = seeded_registry(tmp_path / "reg")
    registry.enroll_many(["alice", "bob", "carol"])
    with tracing.open_model(tmp_path / "model") as base:
        release = registry.release(base, name="v1")
    copies = {name: release.issue(name) for name in ("alice", "bob", "carol")}
    return Operator(registry, copies, model, words, tmp_path / "transcript.jsonl")


@pytest.fixture(autouse=True)
def _seeded_prompts(monkeypatch):
    monkeypatch.setattr(inquiry, "new_chooser", lambda: random.Random(shifted(0)))


@pytest.fixture
def operator(tmp_path):
    return operator_of("llama", tmp_path)


@pytest.fixture
def embedder(tmp_path):
    return operator_of("bert", tmp_path)
