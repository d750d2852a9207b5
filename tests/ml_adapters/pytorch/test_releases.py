import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tracing
from ml_adapters import blackbox, pytorch
from ml_adapters.pytorch import attacks
from ml_adapters.pytorch.training import Workbench
from tests.ml_adapters.pytorch import blobs
from tests.registries import names, seeded_registry
from zkcred.errors import MalformedInput, UnsupportedModel


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    registry, release = blobs.released(tmp_path_factory.mktemp("stacked"), max_cost=0.01)
    return registry, release, {name: release.issue(name) for name in blobs.PEOPLE}


def student_of(teacher, **options):
    return attacks.distil(teacher, blobs.network(48, 40, 32), blobs.ATTACKER, **options)


def test_copies_load_directly_and_cost_no_more_than_was_allowed(stacked):
    costs = []
    for copy in stacked[2].values():
        model = blobs.base()
        model.load_state_dict(copy)
        costs.append(blobs.accuracy(blobs.base()) - blobs.accuracy(model))
    assert 0 < np.mean(costs) <= max(costs) <= 0.01


def test_both_carriers_read_a_copys_weights(stacked):
    registry, _, copies = stacked
    finding = registry.trace(copies["bob"])
    assert names(finding.accused) == ["bob"]
    assert [reading.carrier for reading in finding.readings] == ["spread", "function"]


@pytest.mark.parametrize("name", blobs.PEOPLE)
def test_the_head_alone_gives_its_owner_away(stacked, name):
    registry, _, copies = stacked
    suspect = blobs.base().state_dict() | {"6.weight": copies[name]["6.weight"].half()}
    [accused] = registry.trace(suspect).accused
    assert (accused.name, accused.carrier) == (name, "function")
    assert accused.score > 15  # all 256 bits give 16


def test_a_student_of_another_architecture_is_traced_and_the_judge_agrees(tmp_path):
    registry, release = blobs.released(tmp_path)
    copies = {name: release.issue(name) for name in blobs.PEOPLE}
    student = student_of(blobs.holding(copies["alice"]))
    finding = blackbox.trace(registry, lambda x: blobs.logits(student, x), release="v1")
    assert names(finding.accused) == ["alice"]
    registry.evidence(finding.case, tmp_path / "evidence")
    judgement = tracing.judge(tmp_path / "evidence", head=registry.head())
    assert names(judgement.accused) == ["alice"]


def test_models_that_owe_nothing_to_a_copy_name_nobody(stacked):
    for suspect in (blobs.base(), student_of(blobs.base(), epochs=5), blobs.base(seed=1)):
        assert pytorch.trace(stacked[0], suspect).verdict == "no-certified-evidence"


def test_the_registry_issues_the_same_copy_without_the_module(stacked, tmp_path):
    registry, release, copies = stacked
    plain = tracing.Registry.open(registry.path).get_release("v1").issue("alice")
    release.save("alice", tmp_path / "alice.pt")
    reopened = pytorch.open_release(registry, blobs.network(160, 128, norm=True), name="v1")
    others = {k: torch.as_tensor(v) for k, v in plain.items()}, torch.load(tmp_path / "alice.pt")
    for copy in (*others, reopened.issue("alice")):
        torch.testing.assert_close(dict(copy), copies["alice"], rtol=0, atol=0)


def test_a_tight_max_cost_turns_every_mark_down(stacked, tmp_path):
    _, release = blobs.released(tmp_path, max_cost=0.0002, students=0)
    base, faint, loud = blobs.base().state_dict(), release.issue("bob"), stacked[2]["bob"]
    for name in ("3.weight", "6.weight"):
        assert 0 < (faint[name] - base[name]).norm() < 0.8 * (loud[name] - base[name]).norm()


def test_releasing_from_a_loader_leaves_the_module_and_the_random_state_alone(tmp_path):
    data = TensorDataset(*map(torch.as_tensor, (blobs.OPERATOR, blobs.OPERATOR_LABELS)))
    module, state = blobs.base().train(), torch.get_rng_state()
    loader = DataLoader(data, 500, shuffle=True)
    registry, release = blobs.released(tmp_path, module, inputs=loader, students=1)
    assert names(registry.trace(release.issue("bob")).accused) == ["bob"]
    assert module.training
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(module.state_dict(), blobs.base().state_dict(), rtol=0, atol=0)


def test_a_single_logit_is_marked_and_read_from_one_probability(tmp_path):
    module = blobs.base(outputs=1)
    registry, release = blobs.released(tmp_path, module, students=0)
    model = nn.Sequential(blobs.holding(release.issue("bob"), like=module), nn.Sigmoid())
    finding = blackbox.trace(registry, lambda x: blobs.logits(model, x)[:, 0], release="v1")
    assert names(finding.accused) == ["bob"]


def test_a_bfloat16_head_without_a_bias_keeps_its_form(tmp_path):
    module = blobs.base()
    module[-1].bias = None
    registry, release = blobs.released(tmp_path, module.bfloat16(), students=0)
    copy = release.issue("bob")
    assert {k: v.dtype for k, v in copy.items()} == {
        k: v.dtype for k, v in module.state_dict().items()
    }
    assert names(pytorch.trace(registry, blobs.holding(copy, like=module)).accused) == ["bob"]


def test_a_float64_module_is_released_to_the_last_bit(tmp_path):
    module = blobs.base().double()
    module[0].bias.data += 1e-12
    _, release = blobs.released(tmp_path, module, students=0)
    assert torch.equal(release.issue("bob")["0.bias"], module[0].bias)


def test_token_ids_serve_as_inputs(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(nn.EmbeddingBag(200, 32), nn.Linear(32, 4))
        tokens = torch.randint(200, (600, 5))
    registry, release = blobs.released(tmp_path, module, inputs=tokens, carriers="function")
    model = blobs.holding(release.issue("bob"), like=module)
    finding = blackbox.trace(registry, lambda x: blobs.logits(model, x), release="v1")
    assert names(finding.accused) == ["bob"]
    with pytest.raises(MalformedInput, match="cannot be read from top labels"):
        registry.probes("v1", count=10, labels=True)


def test_images_get_convolutional_students(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(
            nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 38 * 2, 5)
        )
        images = torch.randn(512, 2, 40, 4)
    registry, release = blobs.released(
        tmp_path, module, inputs=images, carriers="function", students=1
    )
    model = blobs.holding(release.issue("bob"), like=module)
    finding = blackbox.trace(registry, lambda x: blobs.logits(model, x), release="v1")
    assert names(finding.accused) == ["bob"]


def test_an_unfit_module_is_refused_with_every_reason_before_any_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Workbench, "minimise", None)
    with pytest.raises(UnsupportedModel) as raised:
        blobs.released(tmp_path, blobs.network(4), carriers=["spread", "scale", "function"])
    for reason in ("weights to mark", "BatchNorm scales", "the head is too narrow"):
        assert reason in str(raised.value)
    assert tracing.Registry.open(tmp_path / "registry").releases() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cost": 1}, "such as 0.01 for one point"),
        ({"max_cost": float("nan")}, "between 0 and 1"),
        ({"carriers": ["fnuction"]}, "one or more of"),
        ({"carriers": ["scale", "scale-hinge"]}, "one form only"),
        ({"carriers": ["function", "trigger"]}, "combine it with spread or scale"),
        ({"students": -1}, "whole number"),
        ({"inputs": blobs.OPERATOR[:100]}, "at least 512"),
        ({"inputs": blobs.OPERATOR[:, :5]}, r"fails on a batch of shape \(4, 5\)"),
        ({"inputs": blobs.OPERATOR * np.inf}, "NaN or infinite"),
        ({"labels": blobs.OPERATOR_LABELS[:5]}, "one for each input"),
        ({"labels": blobs.OPERATOR_LABELS + 1}, "from 0 to 9"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    registry = seeded_registry(tmp_path / "registry")
    with pytest.raises(MalformedInput, match=message):
        pytorch.release(registry, blobs.base(), name="v1", **{"inputs": blobs.OPERATOR} | options)


def test_the_audit_shows_which_attacks_a_release_survives(stacked):
    registry = stacked[0]
    head, inputs, labels = registry.head(), blobs.ATTACKER[:1024], blobs.ATTACKER_LABELS[:1024]
    audit = pytorch.audit(registry, blobs.base(), name="v1", inputs=inputs, labels=labels)
    outcomes = {outcome.attack: outcome for outcome in audit.outcomes}
    assert audit.carriers == ("spread", "function")
    assert len(outcomes) == 8
    for attack in ("distilled, T = 4", "fine-tuned with a new head", "BatchNorm reset and retuned"):
        assert outcomes[attack].named == 1
    assert outcomes["distilled from top labels"].strongest < outcomes["distilled, T = 4"].strongest
    assert registry.head() == head
