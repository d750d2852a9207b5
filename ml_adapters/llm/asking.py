"""Put one prompt to a server, in a given manner."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec
from jinja2 import TemplateError

from ml_adapters.llm.client import ApiClient, EndpointError
from ml_adapters.llm.responses import read_response
from ml_adapters.llm.transcripts import Api, Exchange
from zkcred.errors import MalformedInput, UnsupportedModel

_ROUTES = {"completions": "/completions", "chat": "/chat/completions", "embeddings": "/embeddings"}
NO_SUCH_ROUTE = (404, 405, 501)  # HTTP statuses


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
        messages = _messages_of(exchange)
        return Manner(exchange.api, settings, messages[0].content if len(messages) > 1 else None)


class _Turn(msgspec.Struct):
    content: str


def _messages_of(exchange: Exchange) -> list[_Turn]:
    try:
        return msgspec.convert(exchange.request.get("messages", []), list[_Turn])
    except msgspec.ValidationError as error:
        raise MalformedInput(f"a request in the transcript is damaged: {error}") from error


def text_of(exchange: Exchange) -> str:
    """What was asked, before any template."""
    messages = _messages_of(exchange)
    return messages[-1].content if messages else exchange.prompt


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
            if error.status not in NO_SUCH_ROUTE:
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
        try:
            read_response(response, manner.api)
        except MalformedInput as error:  # one that cannot be read must not be kept
            raise EndpointError(str(error)) from error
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
