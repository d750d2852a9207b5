"""Recipients' names: how they are cleaned, compared and made into file names."""

import hashlib
import re
import unicodedata

from zkcred.errors import MalformedInput

_LONGEST_NAME = 1000
_SPACES = re.compile("[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
# Zero-width spaces, direction marks and soft hyphens come along when a name is pasted.
_PASTED = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
# Controls, line breaks, direction overrides and surrogates could make a report show another name.
_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_FILE_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*~]|^[-. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|conin\$|conout\$|prn|aux|nul|com\d|lpt\d) *(\.|$)")
_LONGEST_STEM = 200  # in bytes, which leaves room for a suffix within the usual 255


def clean_name(text: str) -> str:
    """Return a name as it is stored and shown: composed (NFC), trimmed, with single spaces."""
    name = unicodedata.normalize("NFC", _SPACES.sub(" ", _PASTED.sub("", text)).strip())
    if len(name) > _LONGEST_NAME:
        raise MalformedInput(f"the name {name[:30]!r}... has over {_LONGEST_NAME} characters")
    if _FORBIDDEN.search(name):
        raise MalformedInput(f"the name {name!r} holds a control character; remove it")
    if not name_key(name):
        raise MalformedInput("a name cannot be empty")
    return name


def name_key(name: str) -> str:
    """Fold case, Unicode forms, spacing and invisible characters. Equal keys are one recipient.

    This folds all that a file system does. Upper case comes first because Windows compares in it,
    where the dotless i meets the dotted one.
    """
    if not name.isascii():
        visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
        name = unicodedata.normalize("NFKD", visible).casefold().upper()
    return " ".join(unicodedata.normalize("NFKC", name.casefold()).split())


def file_stem(name: str) -> str:
    """Return the name if it is a safe file name on every system, or else a likeness and a hash.

    Only hashed stems hold a "~", so names with different keys never share a stem.
    """
    key = name_key(name)
    size = len(unicodedata.normalize("NFD", name).encode())
    unsafe = _UNSAFE_IN_FILE_NAME.search(name) or _WINDOWS_DEVICE.match(key)
    if key and size <= _LONGEST_STEM and not unsafe:
        return name
    likeness = re.sub(r"\W+", "_", name)[:16].strip("_") or "name"
    return f"{likeness}~{hashlib.sha256(key.encode()).hexdigest()[:20]}"
