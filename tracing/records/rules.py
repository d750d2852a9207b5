"""The rules that an investigation and its judge both apply to the log."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction

from tracing.records import CarrierTerms, Opened, Released


def why_uncertified(
    release: Released, releases: Iterable[Released], openings: Iterable[Opened]
) -> str | None:
    """Why innocents' rows may have reached a suspect, so that `release` gives leads only."""
    if release.leads_only:
        return f"{release.name} is a training run, in which clients' updates depend on their rows"
    for other in releases:
        if release.name in other.trained_on:
            return (
                f"{other.name} was trained on copies of {release.name}, and may carry their marks"
            )
    for opening in openings:
        if opening.release == release.name:
            return f"the evidence of case {opening.case} disclosed the key of {release.name}"
    return None


def shares(readers: Sequence[tuple[Released, CarrierTerms]]) -> list[Fraction]:
    """Split a budget evenly between the releases that read a suspect, then by carriers' weights.

    Which carriers read a suspect depends on no innocent's row, so the others need no share.
    """
    weights: Counter[str] = Counter()
    for release, carrier in readers:
        weights[release.name] += carrier.share
    return [
        Fraction(carrier.share, weights[release.name] * len(weights))
        for release, carrier in readers
    ]
