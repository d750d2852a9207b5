"""Parents as the registry keeps them: stored once, and studied once for each release."""

import logging
from functools import partial

from tracing import records
from tracing.carriers.interface import Parent
from tracing.formats import ModelFile
from tracing.formats.lora import named_parent
from tracing.models import describe
from tracing.registry.release import Release
from tracing.registry.store import Drafts, Store
from tracing.updates import is_adapter
from zkcred.arrays import Model
from zkcred.errors import UnsupportedModel


def ask_for_parent(base: Model) -> None:
    """Speak up when a model that has a parent is released without it."""
    named = named_parent(base.path) if isinstance(base, ModelFile) else None
    if is_adapter(describe(base)):
        advice = (
            "a LoRA adapter leaks best when merged into the model that it applies to; "
            f"give that model{f', {named!r},' if named else ''} as --parent"
        )
        if isinstance(base, ModelFile):
            raise UnsupportedModel(advice)
        logging.getLogger("zkcred").warning(
            "This release has no parent, but %s, here or to `trace`.", advice
        )
    elif named:
        logging.getLogger("zkcred").warning(
            "This model's files say that it was made from %r. If others can get that model, give "
            "it as --parent, here or to `trace`: a leaker can use it to strip the mark.",
            named,
        )


def known_parent(store: Store, release: Release, kind: str, digest: str) -> Parent | None:
    """The parent with this digest, if it was studied for this carrier before."""
    with store.reading() as log:
        known = log.all(records.Studied, release=release.name, carrier=kind, parent=digest)
    if not known:
        return None
    studied = store.model(known[0].arrays) if known[0].arrays else {}
    return Parent(digest, partial(store.model, digest), studied, known[0].unnoticed)


def own_parent(store: Store, release: Release, kind: str) -> Parent | None:
    """The parent that the release was made with. It is studied when it is first needed."""
    digest = release.terms.parent
    if not digest:
        return None
    if known := known_parent(store, release, kind, digest):
        return known
    studied = release.carrier(kind).study_parent(store.model(digest))
    if studied is None:
        return None
    with store.drafts() as drafts:
        arrays = drafts.add_model(studied) if studied else ""
        log_study(store, drafts, records.Studied(release.name, kind, digest, arrays, 0))
    return known_parent(store, release, kind, digest)


def log_study(store: Store, drafts: Drafts, study: records.Studied) -> None:
    """Keep the drafts that a study names and log it, unless another process got there first."""
    fields = {"release": study.release, "carrier": study.carrier, "parent": study.parent}
    with store.writing() as log:
        if not log.all(records.Studied, **fields):
            drafts.keep()
            log.append(study)
