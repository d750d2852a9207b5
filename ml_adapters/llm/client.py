"""Send requests to a suspect's server, which is trusted with nothing but its own key."""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2
import msgspec
import openai

from zkcred.errors import MalformedInput, ZkcredError

KEY_VARIABLE = "ZKCRED_API_KEY"

_MOST_BYTES = 1 << 23  # of one response
_MOST_SECONDS = 300
_RETRIES = 4
_SPARE_DEPTH = 200  # levels of JSON: a transcript nests a response, and is read from a deeper stack
_HEADERS = ("host", "accept", "content-type", "content-length", "user-agent")


class EndpointError(ZkcredError):
    """A suspect's server cannot be reached, or refuses. `status` is its HTTP status, or 0."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _BoundedBody(httpx2.SyncByteStream):
    def __init__(self, stream: httpx2.SyncByteStream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        size, deadline = 0, time.monotonic() + _MOST_SECONDS
        for chunk in self._stream:
            size += len(chunk)
            if size > _MOST_BYTES or time.monotonic() > deadline:
                limits = f"{_MOST_BYTES:,} bytes or {_MOST_SECONDS} seconds"
                raise httpx2.ReadError(f"a response is over the limit of {limits}")
            yield chunk

    def close(self) -> None:
        self._stream.close()


def clean_url(url: str) -> str:
    """The URL goes into the transcript, so it must hold no secret."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.strip().isprintable():
        raise MalformedInput("the endpoint must be a URL, such as http://127.0.0.1:8080/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise MalformedInput(
            f"the endpoint must have no user, password or query; put its key in {KEY_VARIABLE}"
        )
    root = parts.geturl().rstrip("/")
    for route in ("/chat/completions", "/completions", "/embeddings"):
        root = root.removesuffix(route)
    return root


class ApiClient:
    """The `openai` client, less the key and the headers that it takes from the environment."""

    def __init__(self, url: str) -> None:
        self._url, self._key = url, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise MalformedInput(f"{KEY_VARIABLE} holds characters that no key has")
        hooks: Any = {"request": [self._set_headers], "response": [_bound]}
        self._client = openai.OpenAI(
            base_url=url,
            api_key="unused",
            timeout=_MOST_SECONDS,
            max_retries=_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    def close(self) -> None:
        self._client.close()

    def _set_headers(self, request: httpx2.Request) -> None:
        for name in [name for name in request.headers if name not in _HEADERS]:
            del request.headers[name]
        request.headers["accept-encoding"] = "identity"
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def send(self, route: str, body: Mapping[str, Any] | None = None) -> bytes:
        """POST `body`, or else GET, and return the response's JSON on one line."""
        try:
            if body is None:
                response = self._client.get(route, cast_to=httpx2.Response)
            else:
                response = self._client.post(route, cast_to=httpx2.Response, body=body)
        except openai.APIStatusError as error:
            status, said = error.status_code, self._without_key(error.response.content)[:300]
            hint = f"; put its key in {KEY_VARIABLE}" if status in (401, 403) else ""
            message = f"{self._url}{route} answered {status}: {said!r}{hint}"
            raise EndpointError(message, status) from None
        except openai.APIError as error:
            cause = self._without_key(str(error.__cause__ or error).encode())[:300]
            raise EndpointError(f"no answer from {self._url}{route}: {cause!r}") from None
        content = self._without_key(response.content)
        try:
            msgspec.json.decode("[" * _SPARE_DEPTH + content + "]" * _SPARE_DEPTH, type=msgspec.Raw)
            return msgspec.json.format(content, indent=-1).encode()
        except (ValueError, RecursionError):
            raise EndpointError(f"{self._url}{route} gave no JSON: {content[:100]!r}") from None

    def _without_key(self, content: bytes) -> str:
        """A server may echo the key. One that is short enough to occur by chance is no secret."""
        text = content.decode(errors="replace")
        return text.replace(self._key, "[key]") if len(self._key) >= 12 else text


def _bound(response: httpx2.Response) -> None:
    if response.headers.get("content-encoding", "identity") != "identity":
        raise httpx2.ReadError("a response is compressed, although that was not asked for")
    assert isinstance(response.stream, httpx2.SyncByteStream)
    response.stream = _BoundedBody(response.stream)
