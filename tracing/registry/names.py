"""Recipients' names: how they are cleaned, compared and made into file names."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby

from zkcred.errors import MalformedInput

_LONGEST_NAME = 1000
_SPACES = re.compile("[ \xa0\u1680\u2000-\u200a\u202f\u205f\u3000]+")
# Zero-width spaces, direction marks and soft hyphens come along when a name is pasted.
_PASTED = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
# Controls, line breaks, direction overrides and surrogates could make a report show another name.
_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Unicode's default-ignorable characters show as nothing, and so does the blank of Braille. Joiners
# and variation selectors are part of real spellings, in Persian or Japanese. The others are not.
_SHAPING = re.compile("[\u180b-\u180f\u200c\u200d\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_FILLERS = re.compile(
    "[\u034f\u061c\u115f\u1160\u17b4\u17b5\u2061-\u2065\u206a-\u206f\u2800\u3164\uffa0\ufff0-\ufff8"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e00ff\U000e01f0-\U000e0fff]"
)
# These scripts share the shapes of many letters, and no language mixes them within a word.
_SIMILAR_SCRIPTS = {"ARMENIAN", "CHEROKEE", "COPTIC", "CYRILLIC", "GREEK", "LATIN", "LISU"}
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


def require_unmistakable(
    new: Sequence[str], *, enrolled_ascii: Iterable[str], enrolled_other: Iterable[str]
) -> None:
    """Refuse a new name that a reader could miss, or take for another recipient's.

    Only enrolment calls this, so a name that is already stored stays usable. Two ASCII names
    count as distinct, which spares most registries the comparison.
    """
    new_other = [name for name in new if not name.isascii()]
    shapes = {_shape(name): name for name in enrolled_other}
    new_shapes = {}
    for name in new_other:
        _require_visible(name)
        _require_one_script_per_word(name)
        shape = _shape(name)
        _require_same_recipient(name, shapes.setdefault(shape, name))
        new_shapes[shape] = name
    if any(map(str.isascii, shapes)):
        for name in filter(str.isascii, new):
            _require_same_recipient(name, shapes.get(_shape(name), name))
    if any(map(str.isascii, new_shapes)):
        for name in enrolled_ascii:
            _require_same_recipient(new_shapes.get(_shape(name), name), name)


def _require_visible(name: str) -> None:
    if filler := _FILLERS.search(name):
        raise MalformedInput(
            f"the name {name!a} holds the invisible character U+{ord(filler[0]):04X}; remove it"
        )
    # Letters, numbers, punctuation and symbols show by themselves. Marks need one of them.
    if not any(unicodedata.category(character)[0] in "LNPS" for character in name):
        raise MalformedInput(f"the name {name!a} shows nothing; give it a letter or a digit")


def _require_one_script_per_word(name: str) -> None:
    # A joiner or an accent does not end a word.
    bare = (letter for letter in name if unicodedata.category(letter) not in ("Cf", "Mn"))
    for _, word in groupby(bare, str.isalpha):
        scripts = {unicodedata.name(letter, "").partition(" ")[0] for letter in word}
        if len(mixed := sorted(scripts & _SIMILAR_SCRIPTS)) > 1:
            raise MalformedInput(
                f"the name {name!r} ({name!a}) mixes {mixed[0].title()} and {mixed[1].title()} "
                "letters in one word; retype it in one script, or put a space between them"
            )


def _require_same_recipient(name: str, twin: str) -> None:
    """Two spellings of one name pass here, and are then refused as a duplicate."""
    if name != twin and name_key(name) != name_key(twin):
        raise MalformedInput(
            f"{name!r} looks like {twin!r} ({name!a} and {twin!a}); add a word to tell them apart"
        )


def _shape(name: str) -> str:
    """Equal for names that look alike: the "skeleton" of Unicode's UTS #39, without case."""
    shown = _FILLERS.sub("", _SHAPING.sub("", name))
    # NFKD alone would turn some look-alikes, such as the Greek c, into letters that are none.
    for form in ("NFD", "NFKD"):
        shown = unicodedata.normalize(form, shown).translate(_prototypes())
    return " ".join(unicodedata.normalize("NFD", shown.casefold()).split())


@cache
def _prototypes() -> dict[int, str]:
    """For each character that looks like others, the text that stands for all of them."""
    from confusable_homoglyphs.confusables import confusables_data  # slow to load

    # The data link both ways, and put direction marks around right-to-left characters.
    mark = "\N{LEFT-TO-RIGHT MARK}"
    twins = {
        text.strip(mark): [twin["c"].strip(mark) for twin in listed]
        for text, listed in confusables_data.items()
    }
    prototypes = {}
    for text, (twin, *more) in twins.items():
        if len(text) == 1 and not more:
            only_a_pair = len(twin) == 1 and len(twins[twin]) == 1
            prototypes[ord(text)] = min(text, twin) if only_a_pair else twin
    return prototypes
