# ruff: noqa: RUF001
import pytest

import tracing
from tests.registries import small_model
from zkcred.errors import MalformedInput

TWINS = [
    ("ace", "асе"),  # Cyrillic
    ("ACE", "асе"),
    ("abc", "АВС"),
    ("ANNA", "ΑΝΝΑ"),  # Greek
    ("ΤΟΜ", "ТОМ"),  # Greek and Cyrillic
    ("Lab ace", "Lab асе"),
    ("acé", "асе\u0301"),
    ("co", "ϲο"),
    ("gala", "ɡala"),  # all Latin
    ("bob", "bob\ufe0f"),
    ("a-b", "a\u2010b"),
    ("力", "カ"),
]
REAL_NAMES = [
    *("山田さくら", "サーバー東京", "葛\U000e0100城", "김민준", "李雷", "Lab 東京", "NTTデータ"),
    *("علی\u200cرضا", "דוד", "श्रीनिवास", "สมชาย", "Nguyễn Thị", "Müller & Söhne", "José", "Jose"),
    *("Иван Петров", "Вера", "IT-отдел", "Σοφία", "Արամ", "O’Neil", "Ian", "lan"),
]


@pytest.fixture
def empty(tmp_path):
    return tracing.Registry.create(tmp_path / "empty")


@pytest.mark.parametrize(("first", "second"), TWINS + [pair[::-1] for pair in TWINS])
def test_a_name_that_looks_like_another_is_refused_in_a_batch_and_later(empty, first, second):
    with pytest.raises(MalformedInput, match="looks like"):
        empty.enroll_many([first, second])
    empty.enroll(first)
    with pytest.raises(MalformedInput, match="looks like"):
        empty.enroll(second)
    assert [recipient.name for recipient in empty.recipients()] == [first]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("\u0430lice", "mixes Cyrillic and Latin"),
        ("\u0430\u200dlice", "mixes Cyrillic and Latin"),
        ("b\u03bfb", "mixes Greek and Latin"),
        ("\u3164", "invisible character U.3164"),
        ("\u2800", "invisible character U.2800"),
        ("bob\u115f", "invisible character U.115F"),
        ("bob\U000e0041", "invisible character U.E0041"),
        ("\ufe0f", "shows nothing"),
    ],
)
def test_an_invisible_or_mixed_name_is_refused_by_itself(empty, name, message):
    with pytest.raises(MalformedInput, match=message):
        empty.enroll(name)


def test_real_names_of_many_scripts_enrol(empty):
    empty.enroll_many(REAL_NAMES)
    assert len(empty.recipients()) == len(REAL_NAMES)


def test_another_spelling_of_an_enrolled_name_is_still_a_duplicate(empty):
    empty.enroll("José")
    with pytest.raises(MalformedInput, match="already enrolled"):
        empty.enroll("JOSÉ")


def test_lookalikes_that_are_already_enrolled_are_still_served_and_traced(empty, monkeypatch):
    names = ["alice", "\u0430lice", "\u3164"]
    with monkeypatch.context() as unchecked:
        unchecked.setattr("tracing.registry.enrolment.require_unmistakable", lambda *_, **__: None)
        empty.enroll_many(names)
    empty.enroll("Zoë")
    empty.verify()
    release = empty.release(small_model(), name="v1")
    for name in names:
        assert [entry.name for entry in empty.trace(release.issue(name)).accused] == [name]
