"""Making a release: vet the base, fit its carriers, and commit to all of it."""

from collections.abc import Sequence

from tracing import records
from tracing.carriers.interface import Plan
from tracing.codes import require_count
from tracing.formats import Layout
from tracing.records.keyed_release import fit_carrier
from tracing.records.suspects import Answers
from tracing.registry.log import Log
from tracing.registry.names import name_key
from tracing.registry.reading import read_suspect
from tracing.registry.release import Release
from tracing.registry.store import Drafts, Store
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel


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
) -> None:
    kinds = [plan.kind for plan in plans]
    if not kinds or len(set(kinds)) < len(kinds):
        raise MalformedInput("a release needs at least one carrier, and each kind only once")
    if not model:
        raise UnsupportedModel("the model holds no tensors")
    with store.reading() as log:
        _require_new(log, name, None)
    with store.drafts() as drafts:
        digest = drafts.add_model(model)
        # A training run certifies nobody, so it may start from any base, and more than once.
        exclusive = None if leads_only else digest
        with store.reading() as log:
            _require_new(log, name, exclusive)
        key = store.release_key(name, digest)
        with drafts.model(digest) as base:  # the stored one, whatever happens to the caller's
            undeclared = [release for release in older if release.name not in trained_on]
            inherited = marks_in(store, undeclared, base, answers)
            # Those that give leads only have no certificates to lose, and so count as declared.
            if marked := certifying(store, inherited):
                release = marked[0]
                raise UnsupportedModel(
                    f"this model carries the marks of {release.name}, so its copies would point to "
                    f"{release.name}'s recipients; start from the unmarked base, or declare "
                    f"--trained-on {release.name}, which then gives leads only"
                )
            carriers = [_fit(plan, base, key, drafts) for plan in plans]
        record = records.Released(
            name=name,
            base=digest,
            key_commitment=records.commit(key),
            capacity=capacity,
            carriers=carriers,
            layout=drafts.add_layout(layout) if layout else None,
            trained_on=sorted([*trained_on, *(release.name for release in inherited)]),
            leads_only=leads_only,
        )
        with store.writing() as log:
            _require_new(log, name, exclusive)
            drafts.keep()
            log.append(record)


def _require_new(log: Log, name: str, base: str | None) -> None:
    for release in log.all(records.Released):
        if name_key(release.name) == name_key(name):
            raise MalformedInput(f"a release named {release.name!r} exists; choose another name")
        if release.base == base and not release.leads_only:
            raise MalformedInput(
                f"this model was already released as {release.name}, and two marks on one base "
                f"weaken each other; issue copies of {release.name}"
            )


def certifying(store: Store, releases: Sequence[Release]) -> list[Release]:
    with store.reading() as log:
        return [release for release in releases if not log.why_uncertified(release.terms)]


def marks_in(
    store: Store, releases: Sequence[Release], base: Model, answers: Sequence[Answers] = ()
) -> list[Release]:
    """Those of `releases` whose marks show, at a low threshold, in a base or in its answers."""
    with store.reading() as log:
        # Training echoes its rounds' marks into every base, so those are not looked for.
        issued = {
            each.name: log.issued(each.name) for each in releases if not each.terms.leads_only
        }
    sources = [release for release in releases if len(issued.get(release.name, ()))]
    if not sources:
        return []
    from tracing.certificates.screening import carries_marks

    found = {
        each.release.name
        for each in read_suspect(store, sources, base, answers)
        if carries_marks(each.readout.values, each.code, issued[each.release.name])
    }
    return [release for release in sources if release.name in found]


def _fit(plan: Plan, base: Model, key: bytes, drafts: Drafts) -> records.CarrierTerms:
    require_count("a carrier's share", plan.share, 1_000_000)
    fitted = fit_carrier(plan, base, key)
    arrays = drafts.add_model(fitted.arrays) if fitted.arrays else None
    return records.CarrierTerms(plan.kind, plan.scheme, plan.share, dict(fitted.settings), arrays)
