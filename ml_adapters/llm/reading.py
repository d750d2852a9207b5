"""Read a transcript with the base. It gives the same readout as it grows and all at once."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from ml_adapters.llm import folders, transcripts
from ml_adapters.llm.batches import POOLINGS, embedding_batch, embedding_width, groups, text_batch
from ml_adapters.llm.passages import Passage, Vocabulary
from ml_adapters.llm.responses import read_response
from ml_adapters.llm.transcripts import Exchange
from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.reader import OutputReader
from ml_adapters.pytorch.outputs.residuals import Batch
from ml_adapters.pytorch.training import Device
from tracing.carriers.interface import Carrier, Coverage, Readout
from tracing.progress import track
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel

# For each kind of answer, the tokens of prompts and answers that the comparison is fitted on.
_FIRST_TOKENS = {"logprobs": 192, "embeddings": 64, "sampled": 768, "greedy": 1536}
_FILES = ("transcript", "config.json", "tokenizer.json")


def kind_of(exchange: Exchange) -> str:
    """What a transcript's first exchange says that its answers are."""
    if exchange.api == "embeddings":
        return "embeddings"
    if read_response(exchange.response, exchange.api).has_scores:
        return "logprobs"
    return "greedy" if exchange.request.get("temperature") == 0 else "sampled"


class TranscriptReader:
    """It holds passages back until there are enough to fit the comparison on."""

    def __init__(
        self, network: Network, vocabulary: Vocabulary, kind: str, notes: tuple[str, ...] | None
    ) -> None:
        self.network, self.kind = network, kind
        self._vocabulary, self._notes = vocabulary, notes
        self._reader: OutputReader | None = None
        self._waiting: list[Passage] = []
        self._pooling = POOLINGS[0]
        self.exchanges = self._miscounted = self.answers = 0

    @property
    def has_begun(self) -> bool:
        return self._reader is not None

    @property
    def prompts_differ(self) -> bool:
        """Whether the server's model saw other prompts than ours, to go by its counts of tokens."""
        return self._miscounted > self.exchanges / 2

    def extend(self, exchanges: Sequence[Exchange]) -> None:
        for exchange in exchanges:
            passage = self._vocabulary.passage(exchange, scores=self.kind == "logprobs")
            self.exchanges += 1
            self._miscounted += not passage.counted_alike
            if answers := self._count_answers(passage):
                self.answers += answers
                self._waiting.append(passage)
        if self._reader or _count_tokens(self._waiting) >= _FIRST_TOKENS[self.kind]:
            self._read_waiting()

    def _count_answers(self, passage: Passage) -> int:
        """An embedding that the base cannot have given is a gap, or it would spoil all others."""
        if passage.embedding is None:
            return len(passage.observed)
        fits = 1 < len(passage.embedding) <= embedding_width(self.network)
        return 1 if fits and np.isfinite(passage.embedding).all() else 0

    def readout(self) -> Readout:
        reader = self._read_waiting()
        unit = "embeddings" if self.kind == "embeddings" else "tokens"
        return reader.readout(unit, self.answers, doubted=self.prompts_differ)

    def _read_waiting(self) -> OutputReader:
        if self._reader is None:
            self._reader = self._begin()
        waiting, self._waiting = self._waiting, []
        for batch in track(self._batches(waiting), "Reading answers"):
            self._reader.add(batch)
        return self._reader

    def _begin(self) -> OutputReader:
        if not self._waiting and self.kind == "embeddings":
            raise UnsupportedModel(
                f"no embedding has 2 to {embedding_width(self.network):,} numbers, as the base's "
                "do, so nothing was traced or charged; check --release and --served-model"
            )
        if not self._waiting:
            raise UnsupportedModel(
                "no answer holds anything to read, so nothing was traced or charged; the server "
                "may refuse the prompts, hide a model's thoughts, or have another tokenizer"
            )
        totals = np.cumsum([len(passage.tokens) for passage in self._waiting])
        first = self._waiting[: np.searchsorted(totals, _FIRST_TOKENS[self.kind]) + 1]
        if self.kind == "embeddings":
            self._pooling = max(POOLINGS, key=partial(self._likeness, first))
        return OutputReader(self.network, self._batches(first), self._notes)

    @torch.no_grad()
    def _likeness(self, passages: Sequence[Passage], pooling: str) -> float:
        batch = embedding_batch(passages, pooling, self.network)
        assert batch.numbers is not None
        ours = batch.run(self.network.module)
        return float(torch.cosine_similarity(ours, batch.numbers.nan_to_num()).nansum())

    def _batches(self, passages: Sequence[Passage]) -> list[Batch]:
        if self.kind == "embeddings":
            return [embedding_batch(g, self._pooling, self.network) for g in groups(passages)]
        return [text_batch(group, self.kind, self.network) for group in groups(passages)]


def _count_tokens(passages: Sequence[Passage]) -> int:
    return sum(len(passage.tokens) for passage in passages)


def stored_files(transcript: bytes, config: bytes, tokenizer: bytes) -> Model:
    """What a case keeps, so that a judge needs nothing from elsewhere."""
    contents = (np.frombuffer(each, np.uint8) for each in (transcript, config, tokenizer))
    return dict(zip(_FILES, contents, strict=True))


def read_stored(
    carrier: Carrier, stored: Model, earlier: Coverage | None, device: Device = None
) -> Readout:
    if set(stored) != set(_FILES):
        raise UnsupportedModel(
            "this case is about a module's outputs, and its judge needs that module; "
            "call ml_adapters.pytorch.judge_outputs"
        )
    transcript, settings, tokenizer = (stored[name].tobytes() for name in _FILES)
    _, exchanges, _ = transcripts.parse(transcript, "the stored transcript")
    if not exchanges:
        raise MalformedInput("the transcript holds no answer")
    config = folders.read_config(settings)
    with folders.open_network(config, carrier, exchanges[0].api, device) as network:
        vocabulary = Vocabulary(tokenizer, config)
        notes = earlier.notes if earlier else None
        reader = TranscriptReader(network, vocabulary, kind_of(exchanges[0]), notes)
        reader.extend(exchanges)
        return reader.readout()
