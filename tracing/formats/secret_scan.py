"""Find keys, tokens and passwords in what would travel with a copy.

It knows the usual shapes of credentials. No scan can know everything that is private.
"""

import re
from pathlib import Path

from tracing.formats.layout import Layout
from zkcred.errors import UnsupportedModel

# Each begins with fixed text, which keeps the scan of a large vocabulary fast.
_SHAPES = {
    "a private key": [
        rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----\S{0,4}\s*[\w+/]{4}",
        rb"zkcred-(secret|locked)-\d+-[a-z2-7]{20}",
    ],
    "an access token": [
        rb"hf_(?<!\whf_)(?![xX]{4})[A-Za-z0-9]{30}",
        rb"gh[pousr]_[A-Za-z0-9]{36}",
        rb"github_pat_\w{40}",
        rb"glpat-[\w-]{20}",
        rb"AKIA[A-Z0-9]{16}(?![A-Za-z0-9+/=])",
        rb"AIza[\w-]{35}(?![\w+/=-])",
        rb"sk-(?<![\w-]sk-)(?=[\w-]{0,99}\d)[\w-]{32}",
        rb"xox[abprs]-\d[\w-]{20}",
    ],
    "a password in a URL": [rb"://[\w.%-]{1,64}:(?![$<{]|pass|xxx|\*)[^\s/@\"']{4,128}@[\w-]"],
}
_PATTERNS = [(what, re.compile(shape)) for what, shapes in _SHAPES.items() for shape in shapes]
# A setting whose name promises a secret. Its value is quoted, or is a bare word that ends the line.
_SETTING = re.compile(
    rb"""
    (?: passw(?:or)?d | secret(?:_key)? | (?:api|access|private)[_-]?key
      | (?:access|auth|api|hub|hf)[_-]?token )
    ["']? [ ]{0,4} [:=] [ ]{0,4}
    (?: ["'] (?P<quoted>[^\s"']{6,}) ["'] | (?P<bare>(?=\S*\d)(?=\S*[a-z])[\w+/=@!-]{6,}) \r?$ )
    """,
    re.VERBOSE | re.MULTILINE,
)
_PLACEHOLDER = re.compile(
    rb"[<{$*]|your|xxx|\.\.\.|example|dummy|placeholder|not.needed|_(key|token)$"
    rb"|^(token-abc123|ollama|lm-studio|sk-no-key-required)$"  # as local servers' manuals have it
)
# Signs that are too weak to refuse a base for: any password, and a long key or token.
_WEAK_SIGN = re.compile(
    rb"""
      (passw(or)?d|secret|credentials?|authorization) ["']? [ ]{0,4} [:=]
    | (key|token|auth) (-data)? ["']? [ ]{0,4} [:=] [ ]{0,4} ["']? (?=[\w.+/-]{0,99}\d) [\w.+/-]{20}
    """,
    re.VERBOSE,
)


def find_secret(data: bytes) -> str | None:
    """What kind of secret `data` holds, if any. Never the secret itself."""
    for what, pattern in _PATTERNS:
        if pattern.search(data):
            return what
    for setting in _SETTING.finditer(data.lower()):
        if not _PLACEHOLDER.search(setting["quoted"] or setting["bare"]):
            return "a password or token"
    return None


def may_hold_secret(data: bytes) -> bool:
    """A stricter test, for a file that a copy can do without."""
    return bool(find_secret(data) or _WEAK_SIGN.search(data.lower()))


def require_no_secret(data: bytes, place: str | Path) -> None:
    """Refuse a part of a base that no copy can do without, if it holds a secret."""
    if what := find_secret(data):
        raise UnsupportedModel(
            f"{place} holds {what}, which every recipient would get; take the secret out of it"
        )


def require_no_secret_in(layout: Layout, path: Path) -> None:
    """Scan the text that a file of weights holds beside its tensors."""
    for key, value in layout.metadata.items():
        require_no_secret(spelt(key, value), f"the metadata {key!r} of {path}")
    if layout.format == "npz":
        for name, data in layout.side_files.items():  # NumPy gives a character four bytes
            require_no_secret(data.replace(b"\0", b""), f"the member {name!r} of {path}")


def spelt(key: object, value: str) -> bytes:
    """A setting as a file of settings would hold it."""
    return f'{key}: "{value}"'.encode(errors="backslashreplace")
