"""Refuse a base that carries recipients' marks, and remember whose they were.

The operator still holds the refused model. If it ever leaks, those marks leak with it, although
their recipients did nothing. So their rows give leads only from then on.
"""

from collections.abc import Sequence

import numpy as np

from tracing import records
from tracing.records.readouts import CarrierReadout, read_weights
from tracing.records.suspects import Answers
from tracing.registry.reading import read_suspect
from tracing.registry.release import Release
from tracing.registry.store import Store
from zkcred.arrays import Model
from zkcred.errors import UnsupportedModel
from zkcred.model_digest import digest

_MOST_NAMED = 5


def screen(
    store: Store,
    releases: Sequence[Release],
    base: Model,
    answers: Sequence[Answers] = (),
    *,
    refusal: str,
    remember: bool = True,
) -> list[str]:
    """Raise `refusal`, which names a {release}, if `base` has marks that could certify anyone.

    Otherwise, return the releases whose marks it has. They give leads only already.
    """
    marked = _marked_rows(store, releases, base, answers)
    if not marked:
        return []
    with store.reading() as log:
        doubts = store.doubts(log)
    certifying = [release for release in marked if doubts.may_certify(release.terms)]
    if not certifying:
        return [release.name for release in marked]
    message = refusal.format(release=certifying[0].name)
    if remember:
        model = digest(base).hex()
        consequences = [_demote(store, release, marked[release], model) for release in certifying]
        message = " ".join([f"{message}.", *filter(None, consequences)])
    raise UnsupportedModel(message)


def _marked_rows(
    store: Store, releases: Sequence[Release], base: Model, answers: Sequence[Answers]
) -> dict[Release, set[int] | None]:
    """For each release whose marks show, the slots that they belong to, or None if to anyone."""
    # Training echoes its rounds' marks into every base. They matter only if they can certify.
    sources = {
        each.name: each
        for each in releases
        if each.terms.certifies_rounds or not each.terms.leads_only
    }
    if not sources:
        return {}
    with store.reading() as log:
        slots = {name: log.issued(name) for name in sources}
        if store.doubts(log).ever_rolled_back:  # any of the others may have a forgotten copy
            for name, release in sources.items():
                slots[name] = np.concatenate([slots[name], log.not_issued(release.terms)])
        else:
            sources = {name: release for name, release in sources.items() if len(slots[name])}
    if not sources:
        return {}
    from tracing.certificates.screening import find_marks, rows_standing_out

    marked: dict[Release, set[int] | None] = {}
    for each in read_suspect(store, list(sources.values()), base, answers):
        release = sources[each.release.name]
        if found := find_marks(each.readout.values, each.code, slots[release.name]):
            earlier = marked.get(release, set())
            marked[release] = None if found.others or earlier is None else earlier | {*found.slots}
        if "parts" in each.by_reader and (known := marked.get(release, set())) is not None:
            rows = rows_standing_out(each.by_reader["parts"], each.code, slots[release.name])
            if rows:
                marked[release] = known | {*rows}
    return marked


def bases_holding(
    later: Sequence[Release], read: CarrierReadout, slots: list[int]
) -> dict[int, str]:
    """For each of the slots whose mark is in a `later` release's base or parent, that release.

    Those models were screened, but perhaps before this reader or this parent was known.
    """
    from tracing.certificates.screening import rows_standing_out

    holding: dict[int, str] = {}
    for release in later:
        for model in filter(None, [release.base, release.parent]):
            found = read_weights(read.release, read.kind, model, read.parent)
            for values in found.by_reader.values() if found else ():
                holding |= dict.fromkeys(rows_standing_out(values, read.code, slots), release.name)
    return holding


def _demote(store: Store, release: Release, slots: set[int] | None, model: str) -> str | None:
    """Log one release's part in a refusal, and say what follows from it."""
    rows = None if slots is None else sorted(map(release.row_id, slots))
    with store.writing() as log:
        logged = log.all(records.Demoted, model=model, release=release.name)
        if rows not in [each.rows for each in logged]:
            log.append(records.Demoted(release.name, rows, "refusal", model=model))
        names = sorted(repr(log.name_of(slot)) for slot in slots or ())
        head = log.head().hex()
    if slots is not None and not slots:
        return None
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    whom = f"{', '.join(names[:_MOST_NAMED])}{more}" if names else "every recipient"
    return (
        f"Since you hold such a model, {release.name} now gives leads only for {whom}; "
        f"publish the head {head}."
    )
