"""What an OpenAI-compatible server's response holds, in each of the forms that servers use."""

import base64
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from zkcred.arrays import Array
from zkcred.errors import MalformedInput

_MOST_TOP = 64  # log-probabilities that are kept of one position
_WILD = 1000  # JSON has no infinity, so vLLM writes -9999, and llama.cpp the lowest float


class ScoredToken(msgspec.Struct, frozen=True):
    token: str
    logprob: float | None = None
    id: int | None = None  # from llama.cpp only
    top_logprobs: list["ScoredToken"] | None = None

    def rivals(self) -> list["ScoredToken"]:
        """The likeliest tokens at this position, then this one."""
        listed = [*(self.top_logprobs or [])[:_MOST_TOP], self]
        return [each for each in listed if each.logprob is not None and abs(each.logprob) < _WILD]


class _Logprobs(msgspec.Struct):
    """Chat fills `content`, as llama.cpp does for completions too. Others fill the rest."""

    content: list[ScoredToken] | None = None
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def scored(self) -> list[ScoredToken]:
        if self.content:
            return self.content
        return [
            ScoredToken(token, top_logprobs=[ScoredToken(*pair) for pair in (top or {}).items()])
            for token, top in zip(self.tokens or [], self.top_logprobs or [], strict=False)
        ]


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Completion(msgspec.Struct):
    text: str | None = None
    message: _Message | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Vector(msgspec.Struct):
    embedding: list[float] | str


class _Body(msgspec.Struct):
    choices: list[_Completion] = []
    data: list[_Vector] = []
    usage: Any = None

    def count(self, name: str) -> int | None:
        """An answer is read even if its counts of tokens are missing or make no sense."""
        count = self.usage.get(name) if isinstance(self.usage, dict) else None
        return count if isinstance(count, int) and count > 0 else None


@dataclass(frozen=True)
class ServerAnswer:
    prompt_tokens: int | None
    answer_tokens: int | None = None
    text: str = ""
    scored: list[ScoredToken] = field(default_factory=list)
    stopped: bool = False  # by the model itself
    embedding: Array | None = None

    @property
    def has_scores(self) -> bool:
        return any(len({rival.token for rival in each.rivals()}) > 1 for each in self.scored)


def read_response(response: bytes | msgspec.Raw, api: str) -> ServerAnswer:
    try:
        body = msgspec.json.decode(response, type=_Body)
        prompt_tokens = body.count("prompt_tokens")
        if api == "embeddings" and body.data:
            return ServerAnswer(prompt_tokens, embedding=_numbers(body.data[0].embedding))
    except (ValueError, RecursionError) as error:
        raise MalformedInput(f"a response is not in the API's form: {str(error)[:200]}") from error
    if api == "embeddings" or not body.choices:
        raise MalformedInput(f"a response holds no answer: {bytes(response)[:200]!r}")
    choice = body.choices[0]
    message = choice.message or _Message(choice.text)
    # A server that gives the reasoning apart has dropped the tokens between it and the text.
    text = "" if message.reasoning or message.reasoning_content else message.content or ""
    scored = choice.logprobs.scored() if choice.logprobs else []
    stopped = choice.finish_reason == "stop" and bool(text)
    return ServerAnswer(prompt_tokens, body.count("completion_tokens"), text, scored, stopped)


def _numbers(embedding: list[float] | str) -> Array:
    if isinstance(embedding, str):
        return np.frombuffer(base64.b64decode(embedding), "<f4").astype(np.float32)
    with np.errstate(over="ignore"):
        return np.array(embedding, np.float32)
