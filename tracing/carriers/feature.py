"""ZK-Trace's feature carrier: each position is a keyed direction in the features of one probe."""

from dataclasses import dataclass

import msgspec
import numpy as np

from tracing.carriers import margin_bounds
from tracing.carriers.answers import as_rows
from tracing.carriers.arithmetic import agreement
from tracing.carriers.interface import Context, Coverage, Fitted, Observed, Readout, Row
from tracing.carriers.probing import ProbedCarrier, Probing
from tracing.codes import Code
from tracing.derivation import derive, keystream
from zkcred.arrays import Array

STRENGTH = 0.5

_ROUNDING = 1e-3  # of the margin: readings that all stay below it are the base's, rounded


class FeatureSettings(msgspec.Struct, frozen=True):
    margin: float  # in the features' own units
    hinge: bool  # whether copies are trained as in the paper
    probing: Probing
    version: int


@dataclass(frozen=True)
class MarginCertificate:
    """Floors under a student's symmetric score, in an innocent's standard deviations.

    They hold for every student whose features lie that near the copy's, however it was made. One
    that reaches `threshold` is certified, as long as this carrier alone reads it.
    """

    floor: float  # from the mean squared residual alone: the paper's Proposition 2
    measured_floor: float  # from each probe's own residual
    threshold: float

    @property
    def holds(self) -> bool:
        return max(self.floor, self.measured_floor) >= self.threshold


def fit(key: bytes, probes: Array, features: Array, output_weight: Array | None) -> Fitted:
    """Give each of `probes`, on which the base has `features`, a unit direction.

    Given the `output_weight`, directions lie in its null space, so the mark need not move a logit.
    Without it they are free, as in the paper. Either way, dead units get no part.
    """
    features = features.astype(np.float64)
    draws = keystream(derive(key, "feature", "signs"), features.size).reshape(features.shape)
    deviations = features.std(axis=0)
    directions = (1.0 - 2 * (draws & 1)) * deviations
    if output_weight is not None:
        seen = output_weight.astype(np.float64) * (deviations > 0)
        directions -= directions @ np.linalg.pinv(seen) @ seen
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    margin = STRENGTH * float(np.sqrt(np.mean(directions**2 @ deviations**2)))
    probing = Probing(probes.shape[1:], features.shape[1], len(probes), 0)
    settings = FeatureSettings(margin, output_weight is None, probing, FeatureCarrier.version)
    arrays = {"features": features.astype(np.float32), "directions": directions.astype(np.float32)}
    return Fitted(msgspec.to_builtins(settings), {"probes": np.ascontiguousarray(probes), **arrays})


class FeatureCarrier(ProbedCarrier):
    """Position j reads directions[j] @ (features of probe j - the base's) / margin."""

    version, observes, trains = 1, (Observed.FEATURES,), True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = self.stored_settings(FeatureSettings)
        self.probing = self.settings.probing

    def _read_answers(self, answers: Array, kind: Observed) -> Readout:
        """A gap in an answer erases its position."""
        features = as_rows(answers, self.probing.width, "features")
        whole = np.flatnonzero(np.isfinite(features).all(axis=1))
        found, base = features[whole], self.arrays["features"][whole]
        margins = self._project(found, whole) / self.settings.margin
        values = np.full(self.probing.probes, np.nan)
        if (np.abs(margins) > _ROUNDING).any():
            values[whole] = margins
        centre = self.arrays["features"].mean(axis=0)
        fit = agreement(found - centre, base - centre)
        return Readout(values, Coverage("answers", len(whole), len(answers), fit))

    def certify_margins(
        self, code: Code, row: Row, copy: Array, student: Array, level: float
    ) -> MarginCertificate:
        """Bound what a student keeps of `row`, given its features and the copy's on every probe.

        `level` is the chance at which one innocent may pass. Hoeffding's inequality turns it into a
        threshold that serves whatever the student's bits are.
        """
        margins = self._project(copy, slice(None))
        residuals = np.linalg.norm(student.astype(np.float64) - copy, axis=1)
        spreads = code.biases * (1 - code.biases)
        score = np.sign(margins) @ ((row - code.biases) / np.sqrt(spreads))
        changed = min(
            margin_bounds.changed_bits(margins, float(np.mean(residuals**2)), margin)
            for margin in self.settings.margin * np.linspace(0.1, 1, 10)
        )
        scores = (
            score - margin_bounds.score_drop(row, code.biases, changed),
            score - margin_bounds.measured_drop(row, code.biases, margins, residuals),
            np.sqrt(np.sum(1 / spreads) * -np.log(level) / 2),
        )
        return MarginCertificate(*(float(each / np.sqrt(len(row))) for each in scores))

    def _project(self, features: Array, probes: Array | slice) -> Array:
        moved = features.astype(np.float64) - self.arrays["features"][probes]
        projections: Array = np.vecdot(moved, self.arrays["directions"][probes])
        return projections
