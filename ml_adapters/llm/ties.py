"""Find texts after which the base nearly ties between two tokens.

Greedy decoding shows the mark nowhere else. The search uses neither the key nor any row.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from ml_adapters.llm.passages import Vocabulary
from ml_adapters.pytorch.outputs.network import Network

# A place in a text: the gap between the best two tokens, the text so far, and those two tokens.
Place: TypeAlias = tuple[float, list[int], list[int]]

_TEXTS, _BATCH_TOKENS = 96, 4096  # continued at once, at most
_STEPS = 12  # short texts are cheap to send and to read
_LIKELY = 40  # tokens that a text may go on with
_KEPT = 1 / 40  # of the places


def near_ties(network: Network, vocabulary: Vocabulary, prompts: Iterator[str]) -> Iterator[str]:
    """The base continues the prompts, and each text is cut where it came closest to a tie.

    It ends if the prompts yield nothing new.
    """
    waiting: dict[int, list[list[int]]] = defaultdict(list)  # by length, so that none is padded
    given: set[str] = set()
    for prompt in prompts:
        tokens = vocabulary.encode(prompt, special=True)[: vocabulary.longest - _STEPS - 1]
        waiting[len(tokens)].append(tokens)
        if len(waiting[len(tokens)]) < min(_TEXTS, _BATCH_TOKENS // len(tokens)):
            continue
        places = sorted(_continued(network, waiting.pop(len(tokens)), _STEPS))
        usable = _usable(places, vocabulary, given)
        found = [text for _, text in zip(range(1 + int(_KEPT * len(places))), usable, strict=False)]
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


@torch.no_grad()
def _continued(network: Network, prompts: list[list[int]], steps: int) -> list[Place]:
    texts = torch.tensor(prompts, device=network.device)
    places: list[Place] = []
    module: Any = network.module
    new, cache = texts, None
    head = module.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1:]):
        for _ in range(steps):
            result = module(input_ids=new, past_key_values=cache, use_cache=True)
            logits, best = result.logits[:, -1].topk(min(_LIKELY, result.logits.shape[-1]))
            gaps = (logits[:, 0] - logits[:, 1]).tolist()
            places += zip(gaps, texts.tolist(), best[:, :2].tolist(), strict=True)
            new = best.gather(1, torch.multinomial(logits.softmax(1), 1))
            texts, cache = torch.cat([texts, new], 1), result.past_key_values
    return places
