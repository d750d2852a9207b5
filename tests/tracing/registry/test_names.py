import unicodedata
from pathlib import PureWindowsPath

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tracing.registry.names import clean_name, file_stem, name_key
from zkcred.errors import MalformedInput


@pytest.mark.parametrize("text", ["", " \t", "\u200d", "a\0", "a\x1b[2Jb", "a\u202eb", "\udc80"])
def test_empty_and_deceptive_names_are_refused(text):
    with pytest.raises(MalformedInput):
        clean_name(text)


@pytest.mark.parametrize(
    ("first", "second"), [("Straße", "STRASSE"), ("Y\u0131ld\u0131z", "YILDIZ"), ("a\u200db", "ab")]
)
def test_spellings_of_one_name_share_a_key(first, second):
    assert name_key(first) == name_key(second)


def test_accents_tell_names_apart():
    assert name_key("José") != name_key("Jose")


@pytest.mark.parametrize(
    "name", ["alice", "José", "Lee, Ann", "st-07.b", "李雷", "o'neil", "conan"]
)
def test_a_plain_name_is_its_own_file_name(name):
    assert file_stem(name) == name


def test_unsafe_names_get_safe_files_of_their_own():
    names = ["..", ".", "../a", "/a", "a/b", "a\\b", "a_b", "a:b", "C:", "a", "a.", ".a", "-a"]
    names += ["CON", "nul.txt", "com\xb9", "é" * 300, "é" * 301, "각" * 60, file_stem("a/b")]
    stems = [file_stem(name) for name in names]
    assert len({stem.casefold() for stem in stems}) == len(names)
    for stem in stems:
        assert PureWindowsPath(stem).parts == (stem,)
        assert stem.partition(".")[0].upper() not in ("", "CON", "NUL", "COM\xb9")
        assert not stem.endswith(".")
        assert len(unicodedata.normalize("NFD", stem + ".safetensors").encode()) <= 255


TRICKY = st.text("aAiI\u0131\u0130\u0301\u0345ßẞs\u017f\u03c3ςΣ/_.\u200d", min_size=1, max_size=2)


@given(st.lists(TRICKY, min_size=2, max_size=30))
def test_no_file_system_confuses_the_files_of_different_recipients(texts):
    names = {name_key(text): clean_name(text) for text in texts if name_key(text)}
    assume(names)
    for fold in (str.upper, str.lower, str.casefold):
        stems = (unicodedata.normalize("NFD", file_stem(name)) for name in names.values())
        assert len({fold(stem).replace("\u200d", "") for stem in stems}) == len(names)
