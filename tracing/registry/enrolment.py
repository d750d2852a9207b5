"""Add recipients, revoke them, and change their keys."""

from collections.abc import Iterable

import zkcred
from tracing import records
from tracing.registry.names import clean_name, require_unmistakable
from tracing.registry.store import Store
from zkcred.errors import MalformedInput


def enroll(store: Store, entries: Iterable[str | tuple[str, zkcred.PublicKey | None]]) -> None:
    if isinstance(entries, str):
        raise MalformedInput("enroll_many takes a list of names; for one name, call enroll")
    pairs = ((entry, None) if isinstance(entry, str) else entry for entry in entries)
    recipients = [(clean_name(name), key_text(key)) for name, key in pairs]
    if not recipients:
        raise MalformedInput("there is nobody to enroll; give at least one name")
    with store.writing() as log:
        require_unmistakable(
            [name for name, _ in recipients],
            enrolled_ascii=log.names(in_ascii=True),
            enrolled_other=log.names(in_ascii=False),
        )
        log.append(records.Enrolled(recipients))


def revoke(store: Store, name: str) -> None:
    with store.writing() as log:
        recipient = log.recipient(name)
        if not recipient.revoked:
            log.append(records.Revoked(recipient.name))


def rekey(store: Store, name: str, public_key: zkcred.PublicKey) -> None:
    key = key_text(public_key)
    if key is None:
        raise MalformedInput("rekey needs a public key; to stop logins, revoke the recipient")
    with store.writing() as log:
        recipient, holder = log.recipient(name), log.find("public_key", key)
        if holder is None:
            log.append(records.Rekeyed(recipient.name, recipient.public_key, key))
        elif holder != recipient:
            raise MalformedInput(f"this is the public key of {holder.name!r}; each needs its own")


def key_text(key: zkcred.PublicKey | None) -> str | None:
    if key is not None and not isinstance(key, zkcred.PublicKey):
        raise MalformedInput(f"a public key is a zkcred.PublicKey, not a {type(key).__name__}")
    return None if key is None else str(key)
