"""The transcript file: a header, and then one line of JSON for each request and its response."""

import os
import threading
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec

from zkcred.errors import MalformedInput
from zkcred.outputs import write_bytes

Api: TypeAlias = Literal["completions", "chat", "embeddings"]

MOST_BYTES = 1 << 30


class TranscriptHeader(msgspec.Struct, frozen=True):
    version: int = msgspec.field(name="zkcred-transcript")
    release: str
    endpoint: str


class Exchange(msgspec.Struct, frozen=True):
    time: str  # UTC, by the operator's clock
    api: Api
    prompt: str  # as the model should have seen it, and so after any chat template
    request: dict[str, Any]
    response: msgspec.Raw  # as the server sent it, less its white space


def parse(content: bytes, source: object) -> tuple[TranscriptHeader, list[Exchange], int]:
    """The last value is how many bytes are whole. A crash may have cut the last line short."""
    lines = content.split(b"\n")
    try:
        header = msgspec.json.decode(lines[0].decode("utf-8-sig"), type=TranscriptHeader)
    except (ValueError, RecursionError) as error:
        raise MalformedInput(f"{source} is not a transcript of `zkcred trace`: {error}") from error
    if header.version != 1:
        raise MalformedInput(
            f"{source} is a transcript of version {header.version}; upgrade zkcred"
        )
    exchanges = []
    for number, line in enumerate(lines[1:], 2):
        try:
            if line.strip():
                exchanges.append(msgspec.json.decode(line, type=Exchange))
        except (ValueError, RecursionError) as error:
            if number == len(lines) and not isinstance(error, msgspec.ValidationError):
                return header, exchanges, len(content) - len(line)
            raise MalformedInput(f"{source}: line {number} is damaged: {error}") from error
        if exchanges and exchanges[-1].api != exchanges[0].api:
            raise MalformedInput(f"{source}: line {number} is of another API than the first")
    return header, exchanges, len(content)


def load(path: Path) -> tuple[TranscriptHeader, list[Exchange], int]:
    if path.stat().st_size > MOST_BYTES:
        raise MalformedInput(f"{path} is over the limit of {MOST_BYTES:,} bytes for a transcript")
    return parse(path.read_bytes(), path)


def encode(header: TranscriptHeader, exchanges: list[Exchange]) -> bytes:
    """The one form in which a case stores a transcript, whatever became of its line endings."""
    return msgspec.json.Encoder().encode_lines([header, *exchanges])


class TranscriptFile:
    """Each exchange is on the disk before it is used. Threads may share it."""

    def __init__(self, path: Path, header: TranscriptHeader) -> None:
        self.path, self.header, self._lock = path, header, threading.Lock()
        self.exchanges: list[Exchange] = []
        self._whole = 0
        if path.exists():
            found, self.exchanges, self._whole = load(path)
            if found != header:
                raise MalformedInput(
                    f"{path} is a transcript of {found.endpoint!r} for the release "
                    f"{found.release!r}; name a new file"
                )

    @property
    def is_full(self) -> bool:
        return self._whole > 0.9 * MOST_BYTES

    def append(self, exchange: Exchange) -> None:
        with self._lock:
            if not self._whole:
                start = encode(self.header, [])
                write_bytes(self.path, start, private=True)
                self._whole = len(start)
            with self.path.open("r+b") as file:
                file.seek(self._whole - 1)
                gap = b"" if file.read(1) == b"\n" else b"\n"
                file.write(gap + msgspec.json.encode(exchange) + b"\n")
                self._whole = file.truncate()
                file.flush()
                os.fsync(file.fileno())
            self.exchanges.append(exchange)
