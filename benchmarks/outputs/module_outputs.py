"""Trace e5-small-v2 from its embeddings, and ResNet-50 from its top five probabilities."""

import random
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForImageClassification, AutoTokenizer

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import fine_tunes, pretrained
from benchmarks.support.federated import load
from benchmarks.support.handouts import RECIPIENTS, handout, outcome, summarised
from ml_adapters.llm import prompts
from ml_adapters.pytorch import trace_outputs
from tracing import attacks
from zkcred.arrays import as_model

E5, RESNET50 = "intfloat/e5-small-v2", "microsoft/resnet-50"
TEXTS, IMAGES, PIXELS = 16, 256, 128
OWNER = RECIPIENTS[0]


def mean_pooled(module: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    mask = inputs["attention_mask"][..., None]
    return (module(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)


def embeddings(key: int) -> Iterator[Row]:
    folder = fine_tunes.folder(E5)
    module, texts = AutoModel.from_pretrained(folder), prompts.requests(random.Random(key))
    queries = [f"query: {text}" for text in islice(texts, TEXTS)]
    inputs = AutoTokenizer.from_pretrained(folder)(queries, padding=True, return_tensors="pt")
    with handout(as_model(module.state_dict())) as out:
        copy = out.copy(OWNER)
        for form, weights in {"float32": copy, "int8": attacks.quantised(copy, 8)}.items():
            with torch.no_grad():
                vectors = nn.functional.normalize(mean_pooled(load(module, weights), inputs))
            options: Any = {"release": "v1", "forward": mean_pooled}
            trace = partial(trace_outputs, out.registry, module, inputs, vectors, **options)
            yield {"leak": f"e5-small-v2, {form}"} | outcome(trace, [OWNER])


def top_five(key: int, settings: Settings) -> Iterator[Row]:
    module = AutoModelForImageClassification.from_pretrained(fine_tunes.folder(RESNET50))
    with np.load(settings.data / "cifar10_test.npz") as archive:
        images = np.random.default_rng(key).choice(archive["x"], IMAGES, replace=False)
    inputs = pretrained.imagenet_inputs(images, PIXELS)
    with handout(as_model(module.state_dict())) as out:
        with torch.no_grad():
            suspect = load(module, out.copy(OWNER))
            chances = torch.cat([suspect(each).logits for each in inputs.split(16)]).softmax(1)
        shown = chances.where(chances >= chances.topk(5).values[:, -1:], torch.nan)
        trace = partial(trace_outputs, out.registry, module, inputs, shown, release="v1")
        yield {"leak": "ResNet-50, top 5"} | outcome(trace, [OWNER])


def cells(settings: Settings) -> Mapping[str, Cell]:
    work: dict[str, Cell] = {}
    for key in range(settings.pick(1, 10)):
        work[f"embeddings, key {key}"] = partial(embeddings, key)
        work[f"images, key {key}"] = partial(top_five, key, settings)
    return work


EXPERIMENT = Experiment(
    "Embeddings and top probabilities",
    cells,
    [Table("Who is named", lambda rows: summarised(rows, "leak")), Table("Each trial")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
