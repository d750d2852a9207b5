"""Making a release: vet the base, fit its carriers, and commit to all of it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from blake3 import blake3

from tracing import records
from tracing.carriers.interface import Plan
from tracing.codes import require_count
from tracing.formats import Layout
from tracing.records.doubts import Doubts
from tracing.records.keyed_release import fit_carrier, opened_carrier
from tracing.records.suspects import Answers
from tracing.registry.log import Log
from tracing.registry.names import name_key
from tracing.registry.refusals import screen
from tracing.registry.release import Release
from tracing.registry.store import Drafts, Store
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel

_REFUSAL = (
    "this model carries the marks of {release}, so its copies would point to {release}'s "
    "recipients; start from the unmarked base, or declare --trained-on {release}, which then gives "
    "leads only"
)


def make_release(
    store: Store,
    model: Model,
    *,
    name: str,
    capacity: int,
    plans: Sequence[Plan],
    older: Sequence[Release],
    trained_on: list[str],
    answers: Sequence[Answers],
    leads_only: bool,
    layout: Layout | None,
    parent: Model | None = None,
) -> None:
    kinds = [plan.kind for plan in plans]
    if not kinds or len(set(kinds)) < len(kinds):
        raise MalformedInput("a release needs at least one carrier, and each kind only once")
    if not model:
        raise UnsupportedModel("the model holds no tensors")
    with store.reading() as log:
        doubts = store.doubts(log)
        _require_new(log, doubts, name, None)
    label = _key_label(doubts, plans)
    with store.drafts() as drafts:
        digest = drafts.add_model(model)
        # A training run certifies nobody, so it may start from any base, and more than once.
        exclusive = None if leads_only else digest
        with store.reading() as log:
            _require_new(log, doubts, name, exclusive)
        key = store.release_key(name, digest, label)
        # The stored base, whatever happens to the caller's.
        with drafts.model(digest) as base, _declaring(store, trained_on, name, digest):
            # First, so that a model which cannot be released anyway ends nobody's certificate.
            carriers = [_fit(plan, base, key, drafts) for plan in plans]
            undeclared = [release for release in older if release.name not in trained_on]
            inherited = screen(store, undeclared, base, answers, refusal=_REFUSAL)
            public = "" if parent is None else _add_parent(store, drafts, undeclared, parent)
        record = records.Released(
            name=name,
            base=digest,
            key_commitment=records.commit(key),
            capacity=capacity,
            carriers=carriers,
            layout=drafts.add_layout(layout) if layout else None,
            trained_on=sorted([*trained_on, *inherited]),
            leads_only=leads_only,
            key_label=label,
            parent=public,
        )
        with store.writing() as log:
            _require_new(log, store.doubts(log), name, exclusive)
            drafts.keep()
            log.append(record)


def _add_parent(store: Store, drafts: Drafts, older: Sequence[Release], parent: Model) -> str:
    digest = drafts.add_model(parent)
    with drafts.model(digest) as stored:
        others = [release for release in older if release.terms.parent != digest]
        screen(store, others, stored, refusal=_REFUSAL.replace("this model", "the parent"))
    return digest


def _key_label(doubts: Doubts, plans: Sequence[Plan]) -> str:
    """A lost release gets its key back only if it is made again with the same codes, and before
    the rollback is reconciled. Other codes would give the same bits new ids, which no demotion has.
    """
    epoch = doubts.reconciliations[-1].epoch if doubts.reconciliations else ""
    codes = [(plan.kind, plan.scheme) for plan in plans]
    return blake3(msgspec.json.encode([epoch, codes])).hexdigest()


@contextmanager
def _declaring(store: Store, trained_on: list[str], name: str, base: str) -> Iterator[None]:
    """The model was trained on those releases' copies even if its own release fails."""
    try:
        yield
    except BaseException:
        for source in trained_on:
            with store.writing() as log:
                if not log.all(records.Demoted, release=source, cause="declaration", model=base):
                    log.append(records.Demoted(source, None, "declaration", name, base))
            logging.getLogger("zkcred").warning(
                "%s gives leads only from now on, since you hold a model trained on it.", source
            )
        raise


def _require_new(log: Log, doubts: Doubts, name: str, base: str | None) -> None:
    for release in log.all(records.Released):
        if name_key(release.name) == name_key(name):
            raise MalformedInput(f"a release named {release.name!r} exists; choose another name")
        if release.base == base and not doubts.against_release(release):
            raise MalformedInput(
                f"this model was already released as {release.name}, and two marks on one base "
                f"weaken each other; issue copies of {release.name}"
            )
    if not doubts.rollbacks and any(each.release == name for each in doubts.demotions):
        raise MalformedInput(
            f"a release named {name!r} was lost in a rollback; choose another name"
        )


def _fit(plan: Plan, base: Model, key: bytes, drafts: Drafts) -> records.CarrierTerms:
    require_count("a carrier's share", plan.share, 1_000_000)
    fitted = fit_carrier(plan, base, key)
    return records.CarrierTerms(
        plan.kind,
        plan.scheme,
        plan.share,
        dict(fitted.settings),
        drafts.add_model(fitted.arrays) if fitted.arrays else None,
        opened_carrier(plan.scheme, key, plan.kind).commitment(),
    )
