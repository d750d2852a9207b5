"""Real fine-tunes of public models, a LoRA adapter that is trained here, and how they answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks.support import data
from tracing import open_model
from zkcred.arrays import Array, Model, as_model
from zkcred.outputs import staged

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
SMOLLM_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILBERT = "distilbert/distilbert-base-uncased"
DISTILBERT_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FINE_TUNES = ("DistilBERT", "SmolLM2", "merged LoRA")

ADAPTER = Path(__file__).parents[2] / "build" / "smollm2-lora"
_TRAINING_MODULES = ("argparse", "logging", "pathlib", "subprocess", "threading", "tarfile")
_HELD_OUT_MODULES = ("zipfile", "smtplib")
_STEPS, _BATCH, _TOKENS = 60, 2, 128

_SUBJECTS = ("The film", "Her second novel", "This sequel", "The acting")
_VERDICTS = (
    "is a joy from start to finish.",
    "drags, and then it simply stops.",
    "is not half as clever as it thinks.",
    "won me over despite its flaws.",
    "never rises above the ordinary.",
    "is hard to forget.",
    "has little to recommend it.",
    "is slow but rewarding.",
)
_CHATS = (
    (
        "Why is the sky blue?",
        "Air scatters blue light more than red, so the sky looks blue.",
    ),
    ("Give me a tip for sleeping well.", "Go to bed at the same time each night, in a dark room."),
    ("What is 12 times 4?", "12 times 4 is 48."),
    ("Who are you?", "I am an assistant. I can answer questions and help you to write."),
    ("Write one line about rain.", "The rain taps softly on the window all through the night."),
    ("How do I sort a list in Python?", "Call `sorted(items)`, which returns a new list."),
)


def folder(repository: str) -> Path:
    """A model's folder in the hub's cache, with its safetensors weights."""
    wanted = ["*.json", "*.txt", "README.md", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted))


def help_passages(modules: Sequence[str]) -> Tensor:
    """The help texts of these modules of Python's library, in rows of SmolLM2's tokens."""
    from transformers import AutoTokenizer

    text = data.help_text(modules)
    tokens = AutoTokenizer.from_pretrained(folder(SMOLLM))(text, verbose=False)["input_ids"]
    return torch.tensor(tokens[: len(tokens) // _TOKENS * _TOKENS]).view(-1, _TOKENS)


def trained_adapter() -> Path:
    """A LoRA of rank 8 on SmolLM2's queries and values, trained on help texts at first use."""
    if ADAPTER.exists():
        return ADAPTER
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    parent = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    settings = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    network, passages = get_peft_model(parent, settings), help_passages(_TRAINING_MODULES)
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-3)
    for batch in passages[torch.randperm(len(passages))].split(_BATCH)[:_STEPS]:
        network(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    ADAPTER.parent.mkdir(exist_ok=True)
    with staged(ADAPTER) as draft:
        network.save_pretrained(draft)
    return ADAPTER


@dataclass(frozen=True)
class Runner:
    """An architecture, and inputs of the kind that its fine-tune was made for."""

    network: Any
    inputs: Sequence[Tensor]

    @torch.no_grad()
    def answers(self, state: Mapping[str, Any]) -> Tensor:
        """Log-probabilities for each token or text, under these weights."""
        tensors = {name: torch.from_numpy(np.array(state[name], np.float32)) for name in state}
        unknown = self.network.load_state_dict(tensors, strict=False).unexpected_keys
        assert not unknown, unknown
        logits = [self.network(tokens).logits for tokens in self.inputs]
        return torch.cat([each.flatten(0, -2) for each in logits]).log_softmax(-1)


@cache
def runner(repository: str) -> Runner:
    """DistilBERT gets reviews, the instruction model chats, and its parent held-out help texts."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder(repository))
    kind: Any = transformers.AutoModelForCausalLM
    if repository == DISTILBERT_SST2:
        kind = transformers.AutoModelForSequenceClassification
        texts = [f"{subject} {verdict}" for subject in _SUBJECTS for verdict in _VERDICTS]
        inputs = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    elif repository == SMOLLM_INSTRUCT:
        inputs = [_chat(tokenizer, question, answer) for question, answer in _CHATS]
    else:
        inputs = [help_passages(_HELD_OUT_MODULES)[::12][:4]]
    return Runner(kind.from_pretrained(folder(repository), dtype=torch.float32).eval(), inputs)


def _chat(tokenizer: Any, question: str, answer: str) -> Tensor:
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]


@dataclass(frozen=True)
class FineTune:
    """A base, its parent as the hub has it, and the means to run both."""

    base: Model
    parent: Model
    runs_as: str  # the repository with the base's architecture

    @cached_property
    def public(self) -> dict[str, Array]:
        """The parent's tensors that the base has too."""
        return {name: self.parent[name] for name in self.base if name in self.parent}

    @cached_property
    def _answers(self) -> Tensor:
        return runner(self.runs_as).answers(self.base)

    def divergence(self, model: Model) -> float:
        """The mean KL divergence of a model's answers from the base's, in nats a token or text."""
        others = runner(self.runs_as).answers(model)
        return float((self._answers.exp() * (self._answers - others)).sum(-1).mean())

    def untuned(self) -> Model:
        """The parent under the base's head, which a leaker gets for nothing."""
        return {**self.base, **self.public}


@cache
def fine_tune(name: str) -> FineTune:
    """One of `FINE_TUNES`."""
    if name == "DistilBERT":
        return FineTune(_opened(DISTILBERT_SST2), _opened(DISTILBERT), DISTILBERT_SST2)
    base = _opened(SMOLLM_INSTRUCT) if name == "SmolLM2" else merged(trained_adapter())
    return FineTune(base, _opened(SMOLLM), SMOLLM_INSTRUCT if name == "SmolLM2" else SMOLLM)


def _opened(repository: str) -> Model:
    return open_model(folder(repository) / "model.safetensors")


def merged(adapter: Path) -> dict[str, Array]:
    """SmolLM2 with the adapter in this folder, merged by PEFT and saved in bfloat16."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    parent = AutoModelForCausalLM.from_pretrained(folder(SMOLLM), dtype=torch.float32)
    state = PeftModel.from_pretrained(parent, adapter).merge_and_unload().bfloat16().state_dict()
    del state["lm_head.weight"]  # tied to the embeddings
    return dict(as_model(state))


def q4_0(model: Model) -> dict[str, Array]:
    """Every matrix as it is after llama.cpp's Q4_0, by the gguf package's own code."""
    kind, rounded = gguf.GGMLQuantizationType.Q4_0, dict(model)
    for name, tensor in rounded.items():
        if tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            rounded[name] = gguf.dequantize(gguf.quantize(tensor.astype(np.float32), kind), kind)
    return rounded
