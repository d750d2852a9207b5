"""Ask a suspect's server until there is enough to name a leaker, or the tokens are spent."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from ml_adapters.llm import prompts
from ml_adapters.llm.asking import Asker, Manner, manners
from ml_adapters.llm.passages import Vocabulary
from ml_adapters.llm.reading import TranscriptReader, kind_of
from ml_adapters.llm.responses import read_response
from ml_adapters.llm.ties import near_ties
from ml_adapters.llm.transcripts import Api, Exchange, TranscriptFile
from ml_adapters.pytorch.outputs.reader import RELATED
from tracing.codes import Code
from tracing.decoders.sufficiency import expected_score
from tracing.progress import ticker
from zkcred.errors import MalformedInput, UnsupportedModel

ANSWERS = ("logprobs", "greedy", "sampled")

_ANSWER_TOKENS = {"completions": 64, "chat": 128}
_TRIAL_TOKENS = 12
_GROWTH = 1.25  # of the tokens, from one look at the readout to the next
_LEAST_STEP = {"logprobs": 256, "embeddings": 64, "sampled": 1024, "greedy": 64}
_HOPELESS = 0.5  # a fit
_MOST_UNREAD = 8  # exchanges that hold nothing to read

new_chooser = random.SystemRandom  # of prompts, which a suspect should not foresee
_log = logging.getLogger("zkcred")


@dataclass(frozen=True)
class Wishes:
    """How to ask. Whatever is None is found out from the server."""

    served_model: str | None = None
    api: Api | None = None
    answers: str | None = None
    top: int | None = None
    system: str | None = None
    prompts: Sequence[str] = ()
    max_tokens: int = 20_000
    parallel: int = 8

    def check(self) -> None:
        if self.api not in (None, "completions", "chat", "embeddings"):
            raise MalformedInput(f"the API is completions, chat or embeddings, not {self.api!r}")
        if self.answers not in (None, *ANSWERS):
            raise MalformedInput(f"answers are one of {', '.join(ANSWERS)}, not {self.answers!r}")
        if self.top is not None and (self.top < 2 or self.answers in ("greedy", "sampled")):
            raise MalformedInput("--top is for log-probabilities, and must be at least 2")
        if self.system is not None and self.api not in (None, "chat"):
            raise MalformedInput("only the chat API takes a system prompt")
        if min(self.max_tokens, self.parallel) < 1:
            raise MalformedInput("--max-tokens and --parallel must be at least 1")
        if isinstance(self.prompts, str) or not all(map(str.strip, self.prompts)):
            raise MalformedInput("prompts must be a list of texts, of which none is empty")


class Inquiry:
    def __init__(
        self, asker: Asker, file: TranscriptFile, vocabulary: Vocabulary, wishes: Wishes
    ) -> None:
        self._asker, self._file, self._vocabulary, self._wishes = asker, file, vocabulary, wishes
        self._chooser = new_chooser()
        self._spent = sum(map(self._cost, file.exchanges))
        most = vocabulary.longest - _ANSWER_TOKENS["chat"] - 64  # the rest is for a template
        for number, prompt in enumerate(wishes.prompts, 1):
            if (count := len(vocabulary.encode(prompt))) > max(most, vocabulary.longest // 2):
                raise MalformedInput(
                    f"prompt {number} has {count:,} tokens; shorten it to {most:,}"
                )

    def begin(self, writes_text: bool) -> Exchange:
        """The transcript's first exchange, which fixes how all others are asked."""
        if self._file.exchanges:
            self._require_same_manner(self._file.exchanges[0])
            _log.info("Going on from the %s tokens in %s.", f"{self._spent:,}", self._file.path)
            return self._file.exchanges[0]
        wishes, asker = self._wishes, self._asker
        apis: list[Api] = ["completions", "chat"] if asker.can_chat else ["completions"]
        if wishes.api or wishes.system is not None or not writes_text:
            apis = [wishes.api or ("chat" if writes_text else "embeddings")]
        model = wishes.served_model or asker.only_model()
        texts = {api: next(self._texts(api)) for api in apis}
        tokens = min(_TRIAL_TOKENS, wishes.max_tokens)

        def first(answers: str | None, apis: list[Api]) -> Exchange:
            choices = manners(apis, model, answers, wishes.top, wishes.system)
            return asker.first_exchange(choices, texts, tokens)

        exchange = first(wishes.answers, apis)
        if kind_of(exchange) == "sampled" and wishes.answers is None and not wishes.top:
            exchange = first("sampled", [exchange.api])
            manner = Manner.of(exchange)
            greedy = replace(manner, settings={**manner.settings, "temperature": 0})
            if asker.is_greedy(greedy, texts[manner.api], tokens):
                exchange = asker.ask(greedy, texts[manner.api], tokens)
        elif kind_of(exchange) == "sampled" and wishes.answers != "sampled":
            raise UnsupportedModel(
                "the server gave no log-probabilities; leave out --answers-as and --top"
            )
        self._keep(exchange)
        _log.info("Asking %s for %s, into %s.", exchange.api, kind_of(exchange), self._file.path)
        return exchange

    def _require_same_manner(self, first: Exchange) -> None:
        wishes, manner = self._wishes, Manner.of(first)
        options = {
            "--served-model": (wishes.served_model, manner.settings.get("model")),
            "--api": (wishes.api, manner.api),
            "--answers-as": (wishes.answers, kind_of(first)),
            "--top": (
                wishes.top,
                manner.settings.get("top_logprobs", manner.settings.get("logprobs")),
            ),
            "--system": (wishes.system, manner.system),
        }
        for option, (wished, used) in options.items():
            if wished not in (None, used):
                raise MalformedInput(
                    f"{self._file.path} began with another {option}; name a new file"
                )

    def pursue(self, reader: TranscriptReader, code: Code, colluders: int, goal: float) -> None:
        """Ask until each of `colluders` should score `goal`. No row has a part in that."""
        manner = Manner.of(self._file.exchanges[0])
        texts, length = self._texts(manner.api), _ANSWER_TOKENS.get(manner.api, 0)
        if reader.kind == "greedy" and manner.api == "completions":
            texts, length = near_ties(reader.network, self._vocabulary, texts), 1
        elif reader.kind in ("greedy", "embeddings"):  # asking again would get the same answer
            texts = self._unasked(texts)
        while True:
            reader.extend(self._file.exchanges[reader.exchanges :])
            if reader.has_begun:
                readout = reader.readout()
                share = expected_score(readout.values, code, colluders) / goal
                fit = readout.coverage.fit
                _log.info(f"{self._spent:,} tokens: fit {fit:.1%}, {min(share, 1):.0%} of enough.")
                if share >= 1 or fit < _HOPELESS or (reader.prompts_differ and fit < RELATED):
                    return
            elif reader.exchanges > _MOST_UNREAD and not reader.answers:
                return
            step = max(int(self._spent * (_GROWTH - 1)), _LEAST_STEP[reader.kind])
            if self._file.is_full or not self._ask_for(manner, texts, length, step):
                return

    def _ask_for(self, manner: Manner, texts: Iterator[str], length: int, tokens: int) -> bool:
        """Ask for about so many tokens, and never past the limit. False if nothing was asked."""
        left, requests = self._wishes.max_tokens - self._spent, []
        while left > 0 and tokens > 0 and (text := next(texts, None)) is not None:
            cost = min(length, left) or len(self._vocabulary.encode(text, special=True))
            if cost > left:
                break
            requests.append((text, cost))
            left, tokens = left - cost, tokens - cost
        pool = ThreadPoolExecutor(self._wishes.parallel)
        try:
            with ticker("Asking", len(requests)) as tick:
                asked = [pool.submit(self._ask_and_keep, manner, *each) for each in requests]
                for future in as_completed(asked):
                    self._spent += self._cost(future.result())
                    tick()
        finally:
            pool.shutdown(cancel_futures=True)  # answers that are under way are still kept
        return bool(requests)

    def _ask_and_keep(self, manner: Manner, text: str, tokens: int) -> Exchange:
        exchange = self._asker.ask(manner, text, tokens)
        self._file.append(exchange)
        return exchange

    def _keep(self, exchange: Exchange) -> None:
        self._file.append(exchange)
        self._spent += self._cost(exchange)

    def _cost(self, exchange: Exchange) -> int:
        """The tokens of an answer or, for an embedding, of its text."""
        if exchange.api == "embeddings":
            return len(self._vocabulary.encode(exchange.prompt, special=True))
        counted = read_response(exchange.response, exchange.api).answer_tokens
        asked = exchange.request.get("max_tokens")
        return max(counted or (asked if isinstance(asked, int) else 0), 1)

    def _texts(self, api: Api) -> Iterator[str]:
        """Without end. The user's own come round again."""
        if own := self._wishes.prompts:
            return itertools.cycle(self._chooser.sample(own, len(own)))
        return (
            prompts.openings(self._chooser)
            if api == "completions"
            else prompts.requests(self._chooser)
        )

    def _unasked(self, texts: Iterator[str]) -> Iterator[str]:
        """It ends once the texts only repeat."""
        asked = {_text_of(exchange) for exchange in self._file.exchanges}
        repeats = 0
        for text in texts:
            repeats = repeats + 1 if text in asked else 0
            if repeats > len(self._wishes.prompts) + 100:
                return
            if not repeats:
                asked.add(text)
                yield text


def _text_of(exchange: Exchange) -> object:
    messages = exchange.request.get("messages")
    return str(messages[-1]["content"]) if messages else exchange.prompt
