"""The transcript file: a header, and then one line of JSON for each request and its response."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias

import msgspec

from zkcred.errors import MalformedInput
from zkcred.outputs import write_bytes
from zkcred.scratch import lock_file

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
    exchanges: list[Exchange] = []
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


def load(path: Path) -> tuple[TranscriptHeader, list[Exchange]]:
    with path.open("rb") as file:
        header, exchanges, _ = parse(_content(file, path), path)
    return header, exchanges


def _content(file: BinaryIO, path: Path) -> bytes:
    if os.fstat(file.fileno()).st_size > MOST_BYTES:
        raise MalformedInput(f"{path} is over the limit of {MOST_BYTES:,} bytes for a transcript")
    return file.read()


def encode(header: TranscriptHeader, exchanges: list[Exchange]) -> bytes:
    """The one form in which a case stores a transcript, whatever became of its line endings."""
    return msgspec.json.Encoder().encode_lines([header, *exchanges])


class TranscriptFile:
    """Each exchange is on the disk before it is used. Threads may share it, but processes not.

    A new file is made with the first exchange, so that a server which gives none leaves none.
    """

    def __init__(self, path: Path, header: TranscriptHeader) -> None:
        self.path, self.header, self._turn = path, header, threading.Lock()
        self.exchanges: list[Exchange] = []
        self._file: BinaryIO | None = None
        self._whole_bytes = 0
        if path.exists():
            self._open()

    def _open(self) -> BinaryIO:
        file = self.path.open("r+b")
        try:
            _reserve(file, self.path)
            if content := _content(file, self.path):
                found, self.exchanges, self._whole_bytes = parse(content, self.path)
                if found != self.header:
                    raise MalformedInput(
                        f"{self.path} is a transcript of {found.endpoint!r} for the release "
                        f"{found.release!r}; name a new file"
                    )
            else:
                self._whole_bytes = file.write(encode(self.header, []))
        except BaseException:
            file.close()
            raise
        self._file = file
        return file

    def close(self) -> None:
        with self._turn:
            if self._file:
                self._file.close()

    @property
    def is_full(self) -> bool:
        return self._whole_bytes > 0.9 * MOST_BYTES

    def append(self, exchange: Exchange) -> None:
        with self._turn:
            file = self._file
            if file is None:
                write_bytes(self.path, encode(self.header, []), private=True)
                file = self._open()
            file.seek(self._whole_bytes - 1)
            gap = b"" if file.read(1) == b"\n" else b"\n"  # an editor may have dropped the last
            file.write(gap + msgspec.json.encode(exchange) + b"\n")
            self._whole_bytes = file.truncate()
            file.flush()
            os.fsync(file.fileno())
            self.exchanges.append(exchange)


def _reserve(file: BinaryIO, path: Path) -> None:
    """Two commands would write over each other's answers."""
    with suppress(OSError):  # this file system has no locks
        try:
            lock_file(file, wait=False)
        except (BlockingIOError, PermissionError):
            raise MalformedInput(
                f"another command is adding to {path}; wait for it, or name a new file"
            ) from None
