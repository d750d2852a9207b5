import pytest
import torch

from ml_adapters import blackbox, pytorch
from ml_adapters.pytorch import attacks, insiders
from tests.ml_adapters.pytorch import blobs
from tests.registries import names
from zkcred.errors import MalformedInput, UnsupportedModel

FORMS = ["scale", "feature", "trigger", "scale-hinge", "feature-hinge"]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The registry of one form of carrier, and Alice's and Bob's copies, each made once."""
    made = {}

    def of(form):
        if form not in made:
            options = {"labels": blobs.OPERATOR_LABELS, "max_cost": 0.2} if "hinge" in form else {}
            registry, release = blobs.released(
                tmp_path_factory.mktemp(form), carriers=form, **options
            )
            made[form] = registry, release.issue("alice"), release.issue("bob")
        return made[form]

    return of


@pytest.mark.parametrize("form", FORMS)
def test_a_copy_names_its_owner_a_pair_names_members_and_the_base_nobody(marked, form):
    registry, alice, bob = marked(form)
    assert names(pytorch.trace(registry, blobs.holding(bob)).accused) == ["bob"]
    assert pytorch.trace(registry, blobs.holding(alice, bob)).verdict == "certified-attribute"
    assert pytorch.trace(registry, blobs.base()).verdict == "no-certified-evidence"


@pytest.mark.parametrize("form", FORMS[:3])
def test_our_forms_cost_under_half_a_point(marked, form):
    assert blobs.accuracy(blobs.base()) - blobs.accuracy(blobs.holding(marked(form)[1])) < 0.005


@pytest.mark.parametrize("labels", [False, True])
def test_triggers_are_read_through_an_api(marked, labels):
    registry, alice, _ = marked("trigger")
    model = blobs.holding(alice)

    def api(inputs):
        scores = torch.as_tensor(blobs.logits(model, inputs))
        return scores.argmax(1) if labels else scores.softmax(1).round(decimals=2)

    finding = blackbox.trace(registry, api, release="v1", count=128, labels=labels)
    assert names(finding.accused) == ["alice"]


def test_the_feature_mark_survives_feature_matching_but_not_an_isometry(marked):
    registry, alice, _ = marked("feature")
    for isometry, accused in ((False, ["alice"]), (True, [])):
        student = attacks.match_features(
            blobs.holding(alice), blobs.network(96, 128), blobs.ATTACKER, isometry=isometry
        )
        assert names(pytorch.trace(registry, student).accused) == accused


def test_the_margin_certificate_holds_near_the_copy_and_not_for_the_base(marked):
    registry, alice, _ = marked("feature")
    copy, rounded = blobs.holding(alice), blobs.holding(alice).half()
    near, far = (
        pytorch.margin_certificate(registry, release="v1", name="alice", copy=copy, student=student)
        for student in (rounded, blobs.base())
    )
    assert near.holds
    assert not far.holds
    assert pytorch.trace(registry, rounded).readings[0].thresholds[-2].score <= near.threshold


def test_an_insider_who_negates_its_row_is_certified_as_a_tamperer(marked):
    registry, alice, _ = marked("scale")
    release, copy = registry.get_release("v1"), blobs.holding(alice)
    negated = insiders.rewrite_row(release, "alice", copy, blobs.ATTACKER, steps=60)
    finding = pytorch.trace(registry, negated)
    assert (finding.verdict, names(finding.accused)) == ("certified-tamper", ["alice"])
    bounded = insiders.rewrite_row(release, "alice", copy, blobs.ATTACKER, steps=60, radius=0.005)
    assert pytorch.trace(registry, bounded).verdict == "certified-attribute"


def test_stacked_carriers_each_read_back_and_each_name_the_owner(tmp_path):
    carriers = ["spread", "scale", "trigger", "feature"]
    registry, release = blobs.released(tmp_path, carriers=carriers, max_cost=0.02)
    finding = pytorch.trace(registry, blobs.holding(release.issue("bob")))
    assert names(finding.accused) == ["bob"]
    assert sorted(reading.carrier for reading in finding.readings) == sorted(carriers)


def test_a_reopened_release_trains_the_same_copy(marked):
    registry, alice, _ = marked("feature")
    with pytest.raises(UnsupportedModel, match="open_release"):
        registry.get_release("v1").issue("carol")
    with pytest.raises(MalformedInput, match="needs `inputs`"):
        pytorch.open_release(registry, blobs.base(), name="v1")
    reopened = pytorch.open_release(registry, blobs.base(seed=1), name="v1", inputs=blobs.OPERATOR)
    torch.testing.assert_close(reopened.issue("alice"), alice, rtol=0, atol=0)


def test_a_copy_that_costs_too_much_is_withheld_and_not_recorded(tmp_path):
    registry, release = blobs.released(tmp_path, carriers="trigger", max_cost=1e-6)
    head = registry.head()
    with pytest.raises(UnsupportedModel, match="the copy was withheld"):
        release.issue("alice")
    assert registry.head() == head


def test_the_papers_training_is_refused_without_labels(tmp_path):
    with pytest.raises(UnsupportedModel, match="needs `labels`"):
        blobs.released(tmp_path, carriers="feature-hinge")
