"""Turn an exchange into the tokens that the suspect saw and gave."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from ml_adapters.llm.responses import ScoredToken, ServerAnswer, read_response
from ml_adapters.llm.transcripts import Exchange
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

MOST_TOKENS = 2048  # of one passage

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's, for what no other token spells
_VLLM_ID = re.compile(r"token_id:([0-9]{1,9})")
_NO_TEXT = re.compile("^token_id:|^bytes:|\ufffd")  # an id that we lack, or a part of a character


@dataclass
class Passage:
    """`observed` maps the index of a token to the log-probabilities there, which may be none."""

    tokens: list[int]
    counted_alike: bool  # whether the server counted as many tokens in the prompt as we did
    observed: dict[int, dict[int, float]] = field(default_factory=dict)
    embedding: Array | None = None


class Vocabulary:
    def __init__(self, tokenizer_json: bytes, config: Any) -> None:
        try:
            self._tokenizer = Tokenizer.from_buffer(tokenizer_json)
        except ValueError as error:
            raise MalformedInput(f"the tokenizer cannot be read: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._added = self._tokenizer.get_added_tokens_decoder()
        config = config.get_text_config()  # a model that also takes images nests it
        end = getattr(config, "eos_token_id", None)
        self._end = end if isinstance(end, int) else None
        self._size = config.vocab_size
        self.longest = min(getattr(config, "max_position_embeddings", MOST_TOKENS), MOST_TOKENS)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=special).ids
        return [token for token in tokens if token < self._size]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    @cached_property
    def _texts(self) -> list[str]:
        """Each token as it reads after another, since a first one may lose its space."""
        before = self.encode("a")[-1:]
        size = min(self._size, self._tokenizer.get_vocab_size())
        pairs = [[*before, token] for token in range(size)]
        start = len(self._tokenizer.decode(before, skip_special_tokens=False))
        return [text[start:] for text in self._tokenizer.decode_batch(pairs, False)]

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """The tokens that their text tells apart. Parts of a character all read alike."""
        alike = defaultdict(list)
        for token, text in enumerate(self._texts):
            if text and "\ufffd" not in text:
                alike[text].append(token)
        for text, tokens in alike.items():
            if len(tokens) > 1:  # a model writes "," as its own token, and not as a byte
                alike[text] = [token for token in tokens if not self._is_byte(token)]
        return {text: tokens[0] for text, tokens in alike.items() if len(tokens) == 1}

    def _is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or ""))

    def is_plain(self, token: int) -> bool:
        """Whether it can be told from its text, and is no special one that a server would hide."""
        return (
            token < len(self._texts)
            and self._by_text.get(self._texts[token]) == token
            and token not in self._added
        )

    def _token_of(self, scored: ScoredToken) -> int | None:
        """llama.cpp gives a character of several tokens as one entry, under its last token's id."""
        if named := _VLLM_ID.fullmatch(scored.token):
            return int(named[1]) if int(named[1]) < len(self._texts) else None
        number = scored.id
        if number is not None and 0 <= number < len(self._texts):
            hidden = number in self._added and not scored.token
            if hidden or self._texts[number] == scored.token:
                return number
        return self._by_text.get(scored.token)

    def passage(self, exchange: Exchange, *, scores: bool) -> Passage:
        answer = read_response(exchange.response, exchange.api)
        # A template writes its own special tokens. Servers differ on whether to add any.
        usual = exchange.api != "chat"
        ways = [self.encode(exchange.prompt, special=special) for special in (usual, not usual)]
        matching = [
            way for way in ways if not answer.prompt_tokens or len(way) == answer.prompt_tokens
        ]
        passage = Passage((matching or ways)[0], bool(matching))
        if not 0 < len(passage.tokens) <= self.longest:
            return passage  # which holds no answer
        passage.embedding = answer.embedding
        if scores:
            self._add_scored(passage, answer)
        elif answer.embedding is None:
            self._add_text(passage, exchange, answer)
        del passage.tokens[self.longest :]
        passage.observed = {at: top for at, top in passage.observed.items() if at < self.longest}
        return passage

    def _add_scored(self, passage: Passage, answer: ServerAnswer) -> None:
        for scored in answer.scored[: self.longest]:
            token = self._token_of(scored)
            if token is None and _NO_TEXT.search(scored.token):
                return  # what follows would be read after other tokens than the suspect's
            if token is None:  # split its text, after a line break so that it merges with nothing
                passage.tokens += self._continuation("a\n", scored.token)
                continue
            rivals = ((self._token_of(rival), rival.logprob) for rival in scored.rivals())
            top = {
                rival: value for rival, value in rivals if rival is not None and value is not None
            }
            if len(top) > 1:
                passage.observed[len(passage.tokens)] = top
            passage.tokens.append(token)

    def _add_text(self, passage: Passage, exchange: Exchange, answer: ServerAnswer) -> None:
        is_one_token = 1 in (answer.answer_tokens, exchange.request.get("max_tokens"))
        if is_one_token and answer.text in self._by_text:
            tokens = [self._by_text[answer.text]]
        else:
            tokens = self._continuation(exchange.prompt, answer.text)
        if answer.stopped and self._end is not None and self._end < self._size:
            tokens.append(self._end)
        for token in tokens:
            passage.observed[len(passage.tokens)] = {}
            passage.tokens.append(token)

    def _continuation(self, before: str, text: str) -> list[int]:
        """The tokens of `text` after `before`. On its own, a text may gain a space."""
        text = text[: 64 * self.longest]
        start, whole = self.encode(before), self.encode(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text)
