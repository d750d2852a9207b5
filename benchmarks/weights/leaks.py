"""Trace pretrained models after renaming, permutation, rotation, pruning and export."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tracing
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import exports, pretrained, symmetries
from benchmarks.support.symmetries import Group, State
from tracing import open_model, write_model
from zkcred.arrays import Model, as_model

RECIPIENTS = [f"recipient {number}" for number in range(10)]


@dataclass(frozen=True)
class Subject:
    weights: Callable[[], Model]
    network: Callable[[Model], nn.Module]
    example: Tensor
    groups: Callable[[Model], list[Group]]
    forms: tuple[str, ...]


@dataclass(frozen=True)
class Issued:
    """A release of one file to `RECIPIENTS`, with default settings."""

    registry: tracing.Registry
    folder: Path

    def copy(self, name: str) -> State:
        path = self.folder / "copy.safetensors"
        self.registry.get_release("v1").save(name, path)
        with open_model(path) as model:
            copy = {name: np.array(tensor) for name, tensor in model.items()}
        path.unlink()
        return copy

    def trace(self, path: Path) -> dict[str, Any]:
        started = time.process_time()
        with open_model(path, suspect=True) as suspect:
            finding = self.registry.trace(suspect)
        (reading,) = finding.readings
        return {
            "named": sorted({entry.name for entry in finding.accused}),
            "score": min((entry.score for entry in finding.accused), default=None),
            "threshold": reading.threshold,
            "read %": 100 * reading.coverage.read / reading.coverage.total,
            "fit": reading.coverage.fit,
            "CPU s": time.process_time() - started,
        }


@contextmanager
def issued(base: Model) -> Iterator[Issued]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        registry = tracing.Registry.create(folder / "registry")
        registry.enroll_many(RECIPIENTS)
        with open_model(saved(base, folder / "base.safetensors")) as model:
            registry.release(model, name="v1")
        yield Issued(registry, folder)


def saved(state: Model, path: Path) -> Path:
    path.unlink(missing_ok=True)
    write_model(state, None, path)
    return path


def _vit(state: Model | None = None) -> nn.Module:
    from transformers import ViTForImageClassification

    network = ViTForImageClassification.from_pretrained(pretrained.VIT)
    if state is not None:
        network.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return network.eval()


def _gpt2(state: Model) -> nn.Module:
    network = pretrained.gpt2(state)
    network.config.use_cache = False
    return network


def _leak(subject: Subject, form: str, state: Model, folder: Path) -> Path:
    """Write `state` in one form. Every form in safetensors also loses its names and their order."""
    rng, groups = np.random.default_rng(0), subject.groups(state)
    match form:
        case "ONNX":
            return exports.to_onnx(subject.network(state), subject.example, folder / "float.onnx")
        case "ONNX int8":
            return exports.to_int8(folder / "float.onnx", folder / "int8.onnx")
        case "GGUF Q4_0":
            return exports.to_gguf(state, folder / "leak.gguf", "gpt2", "Q4_0")
        case "permuted":
            state = symmetries.permute(state, groups, rng)
        case "30% of inner channels removed":
            state = symmetries.remove_channels(state, groups, 0.3)
        case "permuted and rotated" | "permuted, padded and rotated":
            state = symmetries.rotate_heads(symmetries.permute(state, groups, rng), groups, rng)
            if "wte.weight" in state:
                state["lm_head.weight"] = state["wte.weight"]
            if "padded" in form:
                stream = subject.groups(state)[0]
                state = symmetries.pad_stream(state, stream, rng, 64, read_junk=100)
            state = symmetries.rotate_stream(state, subject.groups(state)[0], rng)
    return saved(symmetries.rename(state, rng), folder / "leak.safetensors")


def measure(model: str) -> list[Row]:
    subject, owner = SUBJECTS[model], RECIPIENTS[3]
    base = subject.weights()
    with issued(base) as release:
        marked, unmarked = (
            [release.trace(_leak(subject, form, state, release.folder)) for form in subject.forms]
            for state in (release.copy(owner), base)
        )
    return [
        {
            "model": model,
            "form": form,
            "names its owner alone": found.pop("named") == [owner],
            **found,
            "named in the base": len(clean["named"]),
        }
        for form, found, clean in zip(subject.forms, marked, unmarked, strict=True)
    ]


_FORMS = ("renamed", "permuted", "ONNX", "ONNX int8")
_IMAGE = torch.zeros(1, 3, 224, 224)
_heads_of_64 = partial(symmetries.transformer_groups, head_size=64)
SUBJECTS = {
    "ResNet-18": Subject(
        partial(pretrained.weights, pretrained.RESNET18),
        pretrained.resnet18,
        _IMAGE,
        symmetries.resnet_groups,
        (*_FORMS, "30% of inner channels removed"),
    ),
    "ViT-B/16": Subject(
        lambda: dict(as_model(_vit().state_dict())),
        _vit,
        _IMAGE,
        _heads_of_64,
        (*_FORMS, "permuted and rotated", "permuted, padded and rotated"),
    ),
    "GPT-2": Subject(
        partial(pretrained.weights, pretrained.GPT2),
        _gpt2,
        torch.arange(8)[None],
        _heads_of_64,
        (*_FORMS, "GGUF Q4_0", "permuted and rotated", "permuted, padded and rotated"),
    ),
}


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {model: partial(measure, model) for model in SUBJECTS}


EXPERIMENT = Experiment(
    "Leaks in other forms",
    cells,
    [Table(note="Scores are in an innocent's standard deviations. The base has no mark.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
