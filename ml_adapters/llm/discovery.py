"""Find out how a server can be asked, within the operator's wishes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ml_adapters.llm.asking import NO_SUCH_ROUTE, Asker, Manner
from ml_adapters.llm.client import EndpointError
from ml_adapters.llm.reading import kind_of
from ml_adapters.llm.responses import read_response
from ml_adapters.llm.transcripts import Api, Exchange
from zkcred.errors import MalformedInput, UnsupportedModel

_ANSWERS = ("logprobs", "greedy", "sampled")
_TRIAL_TOKENS = 12
_BAD_REQUEST = (400, 422)
_TOPS = (20, 5)  # OpenAI's limits for chat and for completions; vLLM's default limit is 20
# llama.cpp by default, and vLLM if the model's files say so, sample from the likeliest tokens only.
_WHOLE_VOCABULARY = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
# Without it vLLM gives tokens as text, which older versions strip of SentencePiece's spaces.
_TOKEN_IDS = {"return_tokens_as_token_ids": True}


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
        if self.answers not in (None, *_ANSWERS):
            raise MalformedInput(f"answers are one of {', '.join(_ANSWERS)}, not {self.answers!r}")
        if self.top is not None and (self.top < 2 or self.answers in ("greedy", "sampled")):
            raise MalformedInput("--top is for log-probabilities, and must be at least 2")
        if self.system is not None and self.api not in (None, "chat"):
            raise MalformedInput("only the chat API takes a system prompt")
        if min(self.max_tokens, self.parallel) < 1:
            raise MalformedInput("--max-tokens and --parallel must be at least 1")
        if isinstance(self.prompts, str) or not all(map(str.strip, self.prompts)):
            raise MalformedInput("prompts must be a list of texts, of which none is empty")


def apis_to_try(wishes: Wishes, *, writes_text: bool, can_chat: bool) -> list[Api]:
    if wishes.api == "embeddings" or not (wishes.api or writes_text):
        if wishes.answers or wishes.top or wishes.system is not None:
            raise MalformedInput("embeddings take no --answers-as, --top or --system")
        return ["embeddings"]
    if wishes.api:
        return [wishes.api]
    if wishes.system is not None:
        return ["chat"]
    return ["completions", "chat"] if can_chat else ["completions"]


def require_same_manner(wishes: Wishes, first: Exchange, transcript: Path) -> None:
    manner = Manner.of(first)
    top = manner.settings.get("top_logprobs", manner.settings.get("logprobs"))
    options = {
        "--served-model": (wishes.served_model, manner.settings.get("model")),
        "--api": (wishes.api, manner.api),
        "--answers-as": (wishes.answers, kind_of(first)),
        "--top": (wishes.top, top),
        "--system": (wishes.system, manner.system),
    }
    for option, (wished, used) in options.items():
        if wished not in (None, used):
            raise MalformedInput(f"{transcript} began with another {option}; name a new file")


def try_out(asker: Asker, wishes: Wishes, texts: Mapping[Api, str]) -> Exchange:
    """A short exchange in the most telling manner that the server and the wishes allow.

    `texts` has a prompt for each API to try, in order.
    """
    model = wishes.served_model or asker.only_model()
    tokens = min(_TRIAL_TOKENS, wishes.max_tokens)

    def first(answers: str | None, apis: list[Api]) -> Exchange:
        choices = _manners(apis, model, answers, wishes.top, wishes.system)
        return _first_taken(asker, choices, texts, tokens)

    exchange = first(wishes.answers, list(texts))
    if kind_of(exchange) != "sampled" or wishes.answers == "sampled":
        return exchange
    # It gave no log-probabilities. Some servers ignore the wish for them, except in a chat.
    if exchange.api == "completions" and "chat" in texts:
        with suppress(EndpointError, UnsupportedModel):
            chat = first("logprobs", ["chat"])
            if kind_of(chat) == "logprobs":
                return chat
    if wishes.answers or wishes.top:
        raise UnsupportedModel(
            "the server gave no log-probabilities; leave out --answers-as and --top"
        )
    sampled = first("sampled", [exchange.api])
    manner = Manner.of(sampled)
    greedy = replace(manner, settings={**manner.settings, "temperature": 0})
    return _repeated(asker, greedy, texts[manner.api], tokens) or sampled


def _manners(
    apis: list[Api], model: str, answers: str | None, top: int | None, system: str | None
) -> Iterator[Manner]:
    """The ways to ask that the options leave open, from the most telling on."""
    if apis == ["embeddings"]:
        yield Manner("embeddings", {"model": model, "encoding_format": "float"})
        return
    # At temperature 1 it is all the same whether log-probabilities come before or after it.
    plain = {"model": model, "temperature": 0 if answers == "greedy" else 1, "top_p": 1}
    if answers in (None, "logprobs"):
        for count in [top] if top else _TOPS:
            for api in apis:
                scored = plain | {"logprobs": count}
                if api == "chat":
                    scored |= {"logprobs": True, "top_logprobs": count}
                yield Manner(api, scored | _TOKEN_IDS, system)
                yield Manner(api, scored, system)
    if answers != "logprobs" and not top:
        for api in apis:
            yield Manner(api, plain | _WHOLE_VOCABULARY, system)
            yield Manner(api, plain, system)


def _first_taken(
    asker: Asker, manners: Iterator[Manner], texts: Mapping[Api, str], tokens: int
) -> Exchange:
    """Ask in the first manner that the server takes."""
    refusals: list[EndpointError] = []
    missing: set[Api] = set()
    for manner in manners:
        try:
            if manner.api not in missing:
                return asker.ask(manner, texts[manner.api], tokens)
        except EndpointError as error:
            if error.status in NO_SUCH_ROUTE:
                missing.add(manner.api)
            elif error.status not in _BAD_REQUEST:
                raise
            refusals.append(error)
    # The plainest request says the most about what is wrong.
    rejected = [each for each in refusals if each.status in _BAD_REQUEST]
    raise rejected[-1] if rejected else refusals[0]


def _repeated(asker: Asker, manner: Manner, text: str, tokens: int) -> Exchange | None:
    """One exchange, if the server takes the request and gives the same text twice."""
    try:
        exchanges = [asker.ask(manner, text, tokens) for _ in range(2)]
    except EndpointError as error:
        if error.status not in _BAD_REQUEST:
            raise
        return None
    texts = {read_response(each.response, each.api).text for each in exchanges}
    return exchanges[0] if len(texts) == 1 else None
