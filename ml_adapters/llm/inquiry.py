"""Ask a suspect's server until there is enough to name a leaker, or the tokens are spent."""

import itertools
import logging
import random
from collections.abc import Iterator
from functools import partial

from ml_adapters.llm import prompts
from ml_adapters.llm.asking import Asker, Manner, text_of
from ml_adapters.llm.client import EndpointError
from ml_adapters.llm.discovery import Wishes, apis_to_try, require_same_manner, try_out
from ml_adapters.llm.passages import Vocabulary
from ml_adapters.llm.reading import TranscriptReader, kind_of
from ml_adapters.llm.responses import read_response
from ml_adapters.llm.ties import near_ties
from ml_adapters.llm.transcripts import Api, Exchange, TranscriptFile
from ml_adapters.llm.workers import in_parallel
from ml_adapters.pytorch.outputs.reader import RELATED
from tracing.certificates.screening import shows_mark
from tracing.codes import Code
from tracing.decoders.sufficiency import expected_score
from tracing.progress import ticker
from zkcred.errors import MalformedInput

_ANSWER_TOKENS = {"completions": 64, "chat": 128}
_TEMPLATE_TOKENS = 64  # that a chat template is allowed for
_GROWTH = 1.25  # of the tokens, from one look at the readout to the next
_LEAST_STEP = {"logprobs": 256, "embeddings": 64, "sampled": 1024, "greedy": 64}
_HOPELESS_FIT = 0.5
_MOST_UNREAD = 8  # exchanges that hold nothing to read
_MOST_FAILURES = 16  # requests in a row
_CUT_OFF = (401, 402, 429)  # statuses that are about the account, and not about one prompt
_MOST_REPEATS = 100  # texts in a row that were asked before

new_chooser = random.SystemRandom  # of prompts, which a suspect should not foresee
_log = logging.getLogger("zkcred")


class Inquiry:
    def __init__(
        self, asker: Asker, file: TranscriptFile, vocabulary: Vocabulary, wishes: Wishes
    ) -> None:
        self._asker, self._file, self._vocabulary, self._wishes = asker, file, vocabulary, wishes
        self._chooser = new_chooser()
        self._spent = sum(map(self._cost, file.exchanges))
        self._failures = self._failures_in_a_row = 0
        self._ran_out = False  # of texts
        self._check_lengths()

    def _check_lengths(self) -> None:
        encode, longest = self._vocabulary.encode, self._vocabulary.longest
        most = max(longest - _ANSWER_TOKENS["chat"] - _TEMPLATE_TOKENS, longest // 2)
        system = len(encode(self._wishes.system or ""))
        if system >= most:
            raise MalformedInput(f"--system has {system:,} tokens, and must have under {most:,}")
        for number, prompt in enumerate(self._wishes.prompts, 1):
            count = len(encode(prompt))
            if not 0 < count <= most - system:
                raise MalformedInput(
                    f"prompt {number} has {count:,} tokens, and must have 1 to {most - system:,}"
                )

    def begin(self, writes_text: bool) -> Exchange:
        """The transcript's first exchange, which fixes how all others are asked."""
        if self._file.exchanges:
            require_same_manner(self._wishes, self._file.exchanges[0], self._file.path)
            _log.info("Going on from the %s tokens in %s.", f"{self._spent:,}", self._file.path)
            return self._file.exchanges[0]
        apis = apis_to_try(self._wishes, writes_text=writes_text, can_chat=self._asker.can_chat)
        exchange = try_out(self._asker, self._wishes, {api: next(self._texts(api)) for api in apis})
        self._file.append(exchange)
        self._spent += self._cost(exchange)
        _log.info("Asking %s for %s, into %s.", exchange.api, kind_of(exchange), self._file.path)
        return exchange

    def pursue(self, reader: TranscriptReader, code: Code, colluders: int, goal: float) -> None:
        """Ask until each of `colluders` should score `goal`. No row has a part in that."""
        manner = Manner.of(self._file.exchanges[0])
        texts, length = self._texts(manner.api), _ANSWER_TOKENS.get(manner.api, 0)
        asked = set(map(text_of, self._file.exchanges))
        if reader.kind == "greedy" and manner.api == "completions":
            texts, length = near_ties(reader.network, self._vocabulary, texts, asked), 1
        elif reader.kind in ("greedy", "embeddings"):  # asking again would get the same answer
            texts = self._unasked(texts, asked)
        while True:
            reader.extend(self._file.exchanges[reader.exchanges :])
            if self._is_settled(reader, code, colluders, goal):
                break
            step = max(int(self._spent * (_GROWTH - 1)), _LEAST_STEP[reader.kind])
            requests = [] if self._file.is_full else self._next_requests(texts, length, step)
            if not requests:
                _log.warning("Stopped short of enough to name a leaker: %s.", self._why_no_more())
                break
            self._ask_all(manner, requests)
        if self._failures:
            _log.warning("%s request(s) failed, and were left out.", f"{self._failures:,}")

    def _is_settled(
        self, reader: TranscriptReader, code: Code, colluders: int, goal: float
    ) -> bool:
        """Whether there is enough, or more would not help."""
        if not reader.has_begun:
            return reader.exchanges > _MOST_UNREAD and not reader.answers
        readout = reader.readout()
        share = expected_score(readout.values, code, colluders) / goal
        fit = readout.coverage.fit
        _log.info(f"{self._spent:,} tokens: fit {fit:.1%}, {min(share, 1):.0%} of enough.")
        fits_poorly = fit < (RELATED if reader.prompts_differ else _HOPELESS_FIT)
        return share >= 1 or (fits_poorly and not shows_mark(readout.values, code))

    def _why_no_more(self) -> str:
        if self._file.is_full:
            return "the transcript is full"
        if self._ran_out:
            return "the prompts give nothing new; add more to --prompts"
        return f"to go on, raise --max-tokens and give --transcript {self._file.path}"

    def _next_requests(
        self, texts: Iterator[str], length: int, tokens: int
    ) -> list[tuple[str, int]]:
        """Texts and their costs, for about so many `tokens` and never past the limit.

        `length` is that of an answer, or 0 for an embedding, which costs the tokens of its text.
        """
        left = self._wishes.max_tokens - self._spent
        requests = []
        while left > 0 and tokens > 0:
            text = next(texts, None)
            if text is None:
                self._ran_out = True
                break
            cost = min(length, left) if length else len(self._vocabulary.encode(text, special=True))
            if cost > left:
                break
            requests.append((text, cost))
            left, tokens = left - cost, tokens - cost
        return requests

    def _ask_all(self, manner: Manner, requests: list[tuple[str, int]]) -> None:
        """A failure is left out, or a filter that refuses a few prompts would end every trace."""
        jobs = [partial(self._ask_and_keep, manner, *request) for request in requests]
        with ticker("Asking", len(jobs)) as tick, in_parallel(jobs, self._wishes.parallel) as ended:
            for future in ended:
                try:
                    self._spent += self._cost(future.result())
                    self._failures_in_a_row = 0
                except EndpointError as error:
                    self._failures += 1
                    self._failures_in_a_row += 1
                    if error.status in _CUT_OFF or self._failures_in_a_row >= _MOST_FAILURES:
                        raise
                tick()

    def _ask_and_keep(self, manner: Manner, text: str, tokens: int) -> Exchange:
        exchange = self._asker.ask(manner, text, tokens)
        self._file.append(exchange)
        return exchange

    def _cost(self, exchange: Exchange) -> int:
        """The tokens of an answer or, for an embedding, of its text.

        The server's count holds only between what the answer shows and what was asked for. A false
        one could otherwise end the asking at once, or lift the limit.
        """
        if exchange.api == "embeddings":
            return len(self._vocabulary.encode(exchange.prompt, special=True))
        answer = read_response(exchange.response, exchange.api)
        shown = len(answer.scored) or len(self._vocabulary.encode(answer.text))
        asked = exchange.request.get("max_tokens")
        if not isinstance(asked, int):
            asked = shown
        least, most = sorted((shown, asked))
        return max(min(answer.answer_tokens or asked, most), least, 1)

    def _texts(self, api: Api) -> Iterator[str]:
        """Without end. The user's own come round again."""
        if own := self._wishes.prompts:
            return itertools.cycle(self._chooser.sample(own, len(own)))
        if api == "completions":
            return prompts.openings(self._chooser)
        return prompts.requests(self._chooser)

    def _unasked(self, texts: Iterator[str], asked: set[str]) -> Iterator[str]:
        """It ends once the texts only repeat."""
        repeats = 0
        for text in texts:
            if text in asked:
                repeats += 1
                if repeats > len(self._wishes.prompts) + _MOST_REPEATS:
                    return
            else:
                repeats = 0
                asked.add(text)
                yield text
