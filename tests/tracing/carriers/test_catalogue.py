"""What holds for every carrier, and that a new one takes a class and a line in the catalogue."""

import numpy as np
import pytest

import tracing
from tests.registries import names, seeded_registry, small_model
from tracing import attacks
from tracing.audit import audit_release
from tracing.carriers import catalogue
from tracing.carriers.arithmetic import agreement, replaced
from tracing.carriers.interface import Carrier, Context, Coverage, Embedding, Fitted, Plan, Readout
from tracing.codes import linear_scheme
from zkcred.errors import MalformedInput

BIAS, STEP = "layers.0.bias", 0.01


class BiasCarrier(Carrier):
    """Moves each entry of one bias up for a 1, and down for a 0."""

    version = 1

    def embed(self, model, row):
        marked = (model[BIAS] + STEP * (2.0 * row - 1)).astype(np.float32)
        return Embedding(replaced(model, {BIAS: marked}), lambda copy: self.read(copy).values)

    def read(self, suspect):
        found, base = suspect[BIAS], self.context.base[BIAS]
        coverage = Coverage("biases", found.size, base.size, agreement(found, base))
        return Readout((found - base) / STEP, coverage)


def test_a_new_carrier_is_released_audited_traced_and_judged(tmp_path, monkeypatch):
    monkeypatch.setitem(catalogue.CARRIERS, "bias", f"{__name__}:BiasCarrier")
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(["alice", "bob"])
    plan = Plan("bias", linear_scheme(256), lambda base, key, length: Fitted({"version": 1}))
    release = registry.release(small_model(), name="v1", plans=[plan])

    [outcome] = audit_release(release, attacks=[attacks.alone("unchanged", dict)]).outcomes
    assert outcome.named == 1
    leak = release.issue("bob")
    finding = registry.trace(leak)
    assert [(entry.name, entry.carrier) for entry in finding.accused] == [("bob", "bias")]
    registry.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", leak, head=registry.head())
    assert names(ruling.accused) == ["bob"]


@pytest.mark.parametrize("settings", [{"version": 2}, {"version": "1"}, {}])
@pytest.mark.parametrize("kind", catalogue.CARRIERS)
def test_each_carrier_refuses_an_unknown_version(kind, settings, tmp_path):
    context = Context(small_model(), bytes(32), 64, Fitted(settings), tmp_path)
    with pytest.raises(MalformedInput, match="only version 1 is known here; upgrade zkcred"):
        catalogue.open_carrier(kind, context)


def test_an_unknown_carrier_is_refused():
    with pytest.raises(MalformedInput, match="upgrade zkcred"):
        catalogue.open_carrier("future", Context({}, bytes(32), 64, Fitted({"version": 1})))
