"""A transcript loses no answer that was paid for."""

import threading
from contextlib import closing

import msgspec
import pytest

from ml_adapters.llm import transcripts, workers
from ml_adapters.llm.transcripts import Exchange, TranscriptFile, TranscriptHeader
from zkcred.errors import MalformedInput

HEADER = TranscriptHeader(1, "v1", "http://127.0.0.1:1/v1")
EXCHANGE = Exchange("now", "completions", "Thé\u2028茶", {}, msgspec.Raw(b"{}"))


def test_one_command_at_a_time_adds_to_a_transcript(tmp_path):
    path = tmp_path / "transcript"
    with closing(TranscriptFile(path, HEADER)) as first:
        first.append(EXCHANGE)
        with pytest.raises(MalformedInput, match="another command"):
            TranscriptFile(path, HEADER)
    with closing(TranscriptFile(path, HEADER)) as second:
        second.append(EXCHANGE)
    assert transcripts.load(path) == (HEADER, [EXCHANGE, EXCHANGE])


def test_an_empty_file_is_a_new_transcript(tmp_path):
    path = tmp_path / "transcript"
    path.touch()
    with closing(TranscriptFile(path, HEADER)) as file:
        file.append(EXCHANGE)
    assert transcripts.load(path) == (HEADER, [EXCHANGE])


def interrupt(job, count):
    """Start two of so many jobs, and press Ctrl-C while they run."""
    running = threading.Barrier(3)

    def started():
        running.wait()
        job()

    with pytest.raises(KeyboardInterrupt), workers.in_parallel([started] * count, 2):  # noqa: PT012
        running.wait()
        raise KeyboardInterrupt


def test_an_interruption_waits_for_the_answers_under_way_and_asks_no_more(monkeypatch):
    answer, kept = threading.Event(), []
    monkeypatch.setattr(workers._log, "info", lambda *_: answer.set())
    interrupt(lambda: kept.append(answer.wait()), count=10)
    assert kept == [True, True]


def test_a_server_that_stalls_does_not_outlast_an_interruption(monkeypatch):
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0)
    answer, before = threading.Event(), set(threading.enumerate())
    interrupt(answer.wait, count=2)
    stalled = set(threading.enumerate()) - before
    answer.set()
    assert [thread.daemon for thread in stalled] == [True, True]
