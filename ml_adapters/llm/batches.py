"""Run a model of `transformers` on several passages at once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ml_adapters.llm.passages import Passage
from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.residuals import Batch

POOLINGS = ("mean", "first", "last")

_BATCH_TOKENS = 512


def groups(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    """Passages of like length, so that little is padding."""
    group: list[Passage] = []
    for passage in sorted(passages, key=lambda each: len(each.tokens)):
        if group and (len(group) + 1) * len(passage.tokens) > _BATCH_TOKENS:
            yield group
            group = []
        group.append(passage)
    if group:
        yield group


def text_batch(passages: Sequence[Passage], kind: str, network: Network) -> Batch:
    """`kind` is "logprobs", "greedy" or "sampled"."""
    tokens = _padded([passage.tokens for passage in passages], 0, network)
    places = [(row, at) for row, passage in enumerate(passages) for at in passage.observed]
    rows, columns = torch.tensor(places, device=network.device).T
    run = partial(_logits, tokens[:, :-1], rows, columns - 1)
    if kind != "logprobs":
        return Batch(run, choices=tokens[rows, columns], sampled=kind == "sampled")
    tops = [top for passage in passages for top in passage.observed.values()]
    numbers = _padded([list(top.values()) for top in tops], np.nan, network)
    return Batch(run, numbers, _padded([list(top) for top in tops], 0, network))


def _logits(tokens: Tensor, rows: Tensor, columns: Tensor, module: Any) -> Tensor:
    """At those places only, since a vocabulary is wide. Padding comes last, so needs no mask."""
    head = module.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, columns][None]):
        logits: Tensor = module(input_ids=tokens, use_cache=False).logits[0]
    return logits


def embedding_width(network: Network) -> int:
    return int(getattr(network.module.config, "hidden_size", 0))


def embedding_batch(passages: Sequence[Passage], pooling: str, network: Network) -> Batch:
    numbers = _padded([passage.embedding for passage in passages], np.nan, network)
    tokens = _padded([passage.tokens for passage in passages], 0, network)
    lengths = torch.tensor([len(passage.tokens) for passage in passages], device=network.device)
    return Batch(partial(_pooled, tokens, lengths, pooling, numbers.shape[1]), numbers)


def _pooled(tokens: Tensor, lengths: Tensor, pooling: str, width: int, module: Any) -> Tensor:
    """A server may cut its embeddings short, to `width`."""
    mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
    states: Tensor = module(input_ids=tokens, attention_mask=mask.long())[0][..., :width]
    if pooling == "mean":
        return (states * mask[..., None]).sum(1) / lengths[:, None]
    return states[:, 0] if pooling == "first" else states[torch.arange(len(states)), lengths - 1]


def _padded(rows: Sequence[Any], padding: float, network: Network) -> Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=padding).to(network.device)
