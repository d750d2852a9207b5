"""Find out how a server can be asked, and ask it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
from jinja2 import TemplateError

from ml_adapters.llm.client import ApiClient, EndpointError
from ml_adapters.llm.responses import ServerAnswer, read_response
from ml_adapters.llm.transcripts import Api, Exchange
from zkcred.errors import MalformedInput, UnsupportedModel

_ROUTES = {"completions": "/completions", "chat": "/chat/completions", "embeddings": "/embeddings"}
_BAD_REQUEST = (400, 422)
_NO_SUCH_ROUTE = (404, 405, 501)
_TOPS = (20, 5)  # OpenAI's limits for chat and for completions; vLLM's default limit is 20
# llama.cpp by default, and vLLM if the model's files say so, sample from the likeliest tokens only.
_WHOLE_VOCABULARY = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}


@dataclass(frozen=True)
class Manner:
    """An API, and all of a request but its prompt and its length."""

    api: Api
    settings: Mapping[str, Any]
    system: str | None = None

    @staticmethod
    def of(exchange: Exchange) -> "Manner":
        varying = ("prompt", "messages", "input", "max_tokens")
        settings = {name: value for name, value in exchange.request.items() if name not in varying}
        try:
            messages = msgspec.convert(exchange.request.get("messages", []), list[dict[str, str]])
        except msgspec.ValidationError as error:
            raise MalformedInput(f"the transcript's first request is damaged: {error}") from error
        return Manner(exchange.api, settings, messages[0].get("content") if messages[1:] else None)


class _Served(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Served]


class Asker:
    def __init__(self, client: ApiClient, tokenizer: Any) -> None:
        self._client, self._tokenizer = client, tokenizer

    @property
    def can_chat(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def only_model(self) -> str:
        try:
            listed = msgspec.json.decode(self._client.send("/models"), type=_ModelList).data
        except msgspec.ValidationError:
            listed = []
        except EndpointError as error:
            if error.status not in _NO_SUCH_ROUTE:
                raise
            raise MalformedInput(
                f"{error}; check that the URL ends in /v1, or give --served-model"
            ) from error
        if len(listed) != 1:
            names = ", ".join(repr(each.id[:100]) for each in listed[:10]) or "none"
            raise MalformedInput(f"say which model to ask with --served-model; it lists: {names}")
        return listed[0].id

    def ask(self, manner: Manner, text: str, tokens: int) -> Exchange:
        """`tokens` is the most that the answer may have."""
        request, prompt = dict(manner.settings), text
        if manner.api == "embeddings":
            request["input"] = text
        elif manner.api == "completions":
            request |= {"prompt": text, "max_tokens": tokens}
        else:
            messages = [{"role": "user", "content": text}]
            if manner.system is not None:
                messages.insert(0, {"role": "system", "content": manner.system})
            request |= {"messages": messages, "max_tokens": tokens}
            prompt = self._templated(messages)
        response = self._client.send(_ROUTES[manner.api], request)
        read_response(response, manner.api)  # one that cannot be read must not be kept
        time = datetime.now(UTC).isoformat(timespec="seconds")
        return Exchange(time, manner.api, prompt, request, msgspec.Raw(response))

    def _templated(self, messages: list[dict[str, str]]) -> str:
        if not self.can_chat:
            raise UnsupportedModel(
                "the release's folder has no chat template; use --api completions"
            )
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            raise UnsupportedModel(f"the release's chat template refuses this: {error}") from error

    def first_exchange(
        self, manners: Iterator[Manner], text: Mapping[Api, str], tokens: int
    ) -> Exchange:
        """Ask in the first manner that the server takes. `text` has a prompt for each API."""
        refusals: list[EndpointError] = []
        missing: set[Api] = set()
        for manner in manners:
            try:
                if manner.api not in missing:
                    return self.ask(manner, text[manner.api], tokens)
            except EndpointError as error:
                if error.status in _NO_SUCH_ROUTE:
                    missing.add(manner.api)
                elif error.status not in _BAD_REQUEST:
                    raise
                refusals.append(error)
        # The plainest request says the most about what is wrong.
        raise next(
            (each for each in reversed(refusals) if each.status in _BAD_REQUEST), refusals[0]
        )

    def is_greedy(self, manner: Manner, text: str, tokens: int) -> bool:
        """Whether the server takes a temperature of 0, and then repeats itself."""
        try:
            answers = [_answer(self.ask(manner, text, tokens)).text for _ in range(2)]
        except EndpointError as error:
            if error.status not in _BAD_REQUEST:
                raise
            return False
        return answers[0] == answers[1]


def _answer(exchange: Exchange) -> ServerAnswer:
    return read_response(exchange.response, exchange.api)


def manners(
    apis: list[Api], model: str, answers: str | None, top: int | None, system: str | None
) -> Iterator[Manner]:
    """The ways to ask that the options leave open, from the most telling on."""
    tops = [] if answers in ("greedy", "sampled") else [top] if top else list(_TOPS)
    for count in tops if answers == "logprobs" or top else [*tops, 0]:
        for api in apis:
            if api == "embeddings":
                yield Manner(api, {"model": model, "encoding_format": "float"})
                return
            # At temperature 1 it is all the same whether log-probabilities come before or after it.
            settings = {"model": model, "temperature": 0 if answers == "greedy" else 1, "top_p": 1}
            if count and api == "chat":
                settings |= {"logprobs": True, "top_logprobs": count}
            elif count:
                settings["logprobs"] = count
            if not count:  # log-probabilities gain nothing from it
                yield Manner(api, settings | _WHOLE_VOCABULARY, system)
            yield Manner(api, settings, system)
