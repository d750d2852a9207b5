"""Find texts after which the base nearly ties between two tokens.

Greedy decoding shows the mark nowhere else. The search uses neither the key nor any row.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import GenerationConfig

from ml_adapters.llm.passages import Vocabulary
from ml_adapters.pytorch.outputs.network import Network

# A place in a text: the gap between the best two tokens, the text so far, and those two tokens.
Place: TypeAlias = tuple[float, list[int], list[int]]

_TEXTS, _BATCH_TOKENS = 96, 4096  # continued at once, at most
_STEPS = 12  # short texts are cheap to send and to read
_LIKELY = 40  # tokens that a text may go on with
_KEPT = 1 / 30  # of the places


def near_ties(
    network: Network, vocabulary: Vocabulary, prompts: Iterator[str], asked: set[str]
) -> Iterator[str]:
    """The base continues the prompts, and each text is cut where it came closest to a tie.

    It ends if the prompts yield nothing that was not `asked` or given before.
    """
    waiting: dict[int, list[list[int]]] = defaultdict(list)  # by length, so that none is padded
    given = set(asked)
    for prompt in prompts:
        tokens = vocabulary.encode(prompt, special=True)[: vocabulary.longest - _STEPS - 1]
        waiting[len(tokens)].append(tokens)
        if len(waiting[len(tokens)]) < min(_TEXTS, _BATCH_TOKENS // len(tokens)):
            continue
        places = sorted(continued(network, waiting.pop(len(tokens)), _STEPS))
        found = list(islice(_usable(places, vocabulary, given), 1 + int(_KEPT * len(places))))
        if not found:
            return
        yield from found


def _usable(places: list[Place], vocabulary: Vocabulary, given: set[str]) -> Iterator[str]:
    """The new texts that a server will split into the same tokens, with answers that tell."""
    for _, tokens, rivals in places:
        text = vocabulary.decode(tokens)
        is_same = vocabulary.encode(text, special=True) == tokens
        if is_same and text not in given and all(map(vocabulary.is_plain, rivals)):
            given.add(text)
            yield text


def continued(network: Network, prompts: list[list[int]], steps: int) -> list[Place]:
    """Sample from the base after prompts of one length. The places come step by step."""
    places: list[Place] = []

    def sample(texts: Tensor, scores: Tensor) -> Tensor:
        """Note each text's place, and give scores that make greedy decoding take a drawn token."""
        logits, best = scores.topk(min(_LIKELY, scores.shape[1]))
        gaps = (logits[:, 0] - logits[:, 1]).tolist()
        places.extend(zip(gaps, texts.tolist(), best[:, :2].tolist(), strict=True))
        drawn = best.gather(1, torch.multinomial(logits.softmax(1), 1))
        return torch.zeros_like(scores).scatter_(1, drawn, 1)

    module: Any = network.module
    module.generation_config = GenerationConfig(max_new_tokens=steps)  # greedy, and with no end
    texts = torch.tensor(prompts, device=network.device)
    module.generate(texts, attention_mask=torch.ones_like(texts), logits_processor=[sample])
    return places
