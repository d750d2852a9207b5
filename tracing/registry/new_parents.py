"""Accept a parent that is given with a trace: screen it for marks, store it, and study it."""

from collections.abc import Sequence
from contextlib import nullcontext

from tracing import records
from tracing.registry.parents import known_parent, log_study
from tracing.registry.refusals import screen
from tracing.registry.release import Release
from tracing.registry.store import Drafts, Store
from zkcred.arrays import Model
from zkcred.errors import UnsupportedModel
from zkcred.model_digest import digest

_MOST_UNNOTICED = 0.9  # of a mark, in a parent
_MARKED_PARENT = (
    "the parent carries the marks of {release}, so reading with it could point to an innocent; "
    "give the public model that the base was fine-tuned from, never a copy or the suspect"
)


def accept_parent(store: Store, releases: Sequence[Release], parent: Model) -> str:
    """Study a parent for each release that it fits, unless that was done, and return its digest."""
    name = digest(parent).hex()
    others = [release for release in releases if release.terms.base != name]
    carriers = [(release, kind) for release in others for kind in release.kinds]
    new = [each for each in carriers if not known_parent(store, *each, name)]
    is_stored = len(new) < len(carriers)
    if is_stored and not new:
        return name
    with store.drafts() as drafts:
        # All that follows reads the stored bytes, which cannot change from one step to the next.
        name = name if is_stored else drafts.add_model(parent)
        with nullcontext(store.model(name)) if is_stored else drafts.model(name) as stored:
            studies = _screened_studies(store, drafts, releases, new, stored, name)
        if not studies and not is_stored:
            raise UnsupportedModel(
                "the parent fits no release, so nothing was traced or charged; "
                "give the public model that the base was fine-tuned from, or no --parent"
            )
        for study in studies:
            log_study(store, drafts, study)
    return name


def _screened_studies(
    store: Store,
    drafts: Drafts,
    releases: Sequence[Release],
    carriers: Sequence[tuple[Release, str]],
    parent: Model,
    name: str,
) -> list[records.Studied]:
    """A record for each of `carriers` that the parent fits. Its arrays are left in `drafts`."""
    fitting = []
    for release, kind in carriers:
        studied = release.carrier(kind).study_parent(parent)  # worked out only when it is stored
        if studied is not None:
            fitting.append((release, kind, studied))
    if fitting:
        # Nothing will be built on this model, and it may be a suspect that was given by mistake.
        # So a refusal demotes nobody.
        unproven = [release for release in releases if release.terms.parent != name]
        screen(store, unproven, parent, refusal=_MARKED_PARENT, remember=False)
    studies = []
    for release, kind, studied in fitting:
        unnoticed = _unnoticed(release, kind, parent, name)
        arrays = drafts.add_model(studied) if studied else ""
        studies.append(records.Studied(release.name, kind, name, arrays, unnoticed))
    return studies


def _unnoticed(release: Release, kind: str, parent: Model, name: str) -> float:
    share = 0 if name == release.terms.parent else release.carrier(kind).unnoticed_in(parent)
    if not share < _MOST_UNNOTICED:
        raise UnsupportedModel(
            _MARKED_PARENT.replace("carries", "may carry").format(release=release.name)
        )
    return share
