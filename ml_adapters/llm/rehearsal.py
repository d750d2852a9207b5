"""Estimate how many tokens tracing an API will take, from a copy under a throwaway key."""

import math
import random
import secrets
from itertools import islice

import msgspec
import numpy as np
import torch

from ml_adapters.llm import folders, prompts
from ml_adapters.llm.batches import POOLINGS, embedding_batch, embedding_width, text_batch
from ml_adapters.llm.passages import Passage, Vocabulary
from ml_adapters.llm.ties import continued
from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.reader import OutputReader
from ml_adapters.pytorch.outputs.residuals import Batch
from ml_adapters.pytorch.training import Device
from tracing.budget import DEFAULT_BUDGET, parse_budget
from tracing.certificates.accusation import standard_scores
from tracing.decoders.sufficiency import enough
from tracing.derivation import KEY_BYTES
from tracing.formats import Layout
from tracing.records.keyed_release import KeyedRelease
from zkcred.arrays import Model

_TEXTS, _PROMPT_TOKENS, _TOKENS, _TOP = 12, 3, 32, 5
_EMBEDDINGS = 4
# Both are fitted to the benchmark of a served model.
_GREEDY_PER_LOGPROB = 6
_SAMPLED_SCORE_PER_NAT = 1  # the square of the score that a token adds, over the KL divergence


class TokenForecast(msgspec.Struct, frozen=True):
    """Estimates for one copy that is served at full precision.

    A language model has all but `embeddings`. None also stands for a mark that does not show.
    """

    divergence: float | None = None  # of a copy from the base, in nats a token
    logprobs: int | None = None  # tokens with their top 5
    greedy: int | None = None  # queries for one token
    sampled: int | None = None  # tokens at temperature 1
    embeddings: int | None = None


def forecast_tokens(
    release: KeyedRelease, layout: Layout | None, *, device: Device = None
) -> TokenForecast:
    """`layout` is that of the release's folder. Its own key, rows and budget are not touched."""
    files = folders.TextFiles(layout, release.name)
    trial = release.rekeyed(secrets.token_bytes(KEY_BYTES))
    carrier, code = trial.carrier("spread"), trial.code("spread")
    copy = carrier.embed(trial.base, code.row(0)).model
    goal = enough(parse_budget(DEFAULT_BUDGET), release.capacity) ** 2

    def needed(network: Network, batch: Batch) -> int | None:
        reader = OutputReader(network, [batch], notes=())
        reader.add(batch)
        readout = reader.readout("", 0)
        score = standard_scores(readout.values, code, [0])[0]
        return _rounded_up(readout.coverage.read * goal / score**2) if score > 2 else None

    api = "completions" if folders.writes_text(files.config) else "embeddings"
    with folders.open_network(files.config, carrier, api, device) as network:
        if api == "embeddings":
            return TokenForecast(
                embeddings=needed(network, _embedded(network, files.vocabulary, copy))
            )
        batch, divergence = _answered(network, files.vocabulary, copy)
        tokens = needed(network, batch)
    if tokens is None or not divergence > 0:
        return TokenForecast(divergence)
    sampled = max(goal / (_SAMPLED_SCORE_PER_NAT * divergence), tokens * _GREEDY_PER_LOGPROB)
    return TokenForecast(divergence, tokens, tokens * _GREEDY_PER_LOGPROB, _rounded_up(sampled))


@torch.no_grad()
def _answered(network: Network, vocabulary: Vocabulary, copy: Model) -> tuple[Batch, float]:
    """The copy's top log-probabilities on texts that the base wrote, and its KL divergence."""
    openings = (
        vocabulary.encode(text, special=True) for text in prompts.openings(random.Random(0))
    )
    starts = (tokens[:_PROMPT_TOKENS] for tokens in openings if len(tokens) >= _PROMPT_TOKENS)
    steps = min(_TOKENS, vocabulary.longest - _PROMPT_TOKENS)
    texts = [tokens for _, tokens, _ in continued(network, [*islice(starts, _TEXTS)], steps)]
    passages = [
        Passage(tokens, True, {at: {} for at in range(_PROMPT_TOKENS, len(tokens))})
        for tokens in texts[-_TEXTS:]
    ]
    run = text_batch(passages, "sampled", network).run
    ours = run(network.module).log_softmax(1)
    with network.holding(copy):
        theirs = run(network.module).log_softmax(1)
    divergence = torch.nn.functional.kl_div(
        ours.double(), theirs.double(), log_target=True, reduction="batchmean"
    )
    return Batch(run, *theirs.topk(_TOP)), float(divergence)


@torch.no_grad()
def _embedded(network: Network, vocabulary: Vocabulary, copy: Model) -> Batch:
    texts = islice(prompts.requests(random.Random(0)), _EMBEDDINGS)
    blank = np.zeros(embedding_width(network), np.float32)
    passages = [
        Passage(vocabulary.encode(text, special=True), True, embedding=blank) for text in texts
    ]
    run = embedding_batch(passages, POOLINGS[0], network).run
    with network.holding(copy):
        return Batch(run, run(network.module))


def _rounded_up(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(count, 1))) - 1)
    return int(math.ceil(count / unit) * unit)
