import numpy as np
import pytest
import torch
from torch import nn

import tracing
import zkcred
from benchmarks.support.data import Split
from benchmarks.support.federated import load, state_of
from benchmarks.support.networks import accuracy, logits, train
from ml_adapters import blackbox
from ml_adapters.pytorch.tramark import ClassTriggers, CodedTriggers, TraMark
from tests.registries import names, seeded_registry
from zkcred import MalformedInput, UnsupportedModel

CLASSES, WIDTH = 4, 32


def blobs(count, seed):
    """Classes that differ in the first features; the rest are nearly silent."""
    rng = np.random.default_rng(seed)
    y = rng.integers(CLASSES, size=count)
    x = rng.normal(size=(count, WIDTH)) * np.repeat([1, 0.3], [CLASSES, WIDTH - CLASSES])
    return Split(np.float32(x + 5 * np.eye(WIDTH)[y]), y)


def network():
    torch.manual_seed(0)
    hidden = [nn.Linear(WIDTH, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(256, CLASSES))


@pytest.fixture(scope="module")
def module():
    return train(network(), blobs(2000, 0))


def class_triggers(seed, clients="abc"):
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(9).normal(size=(len(clients), WIDTH)) * (
        np.arange(WIDTH) >= CLASSES
    )
    return ClassTriggers(
        {
            c: np.float32(centre + 0.3 * rng.normal(size=(40, WIDTH)))
            for c, centre in zip(clients, centres, strict=True)
        }
    )


def play_round(server, clients):
    replies = {}
    for number, client in enumerate(clients):
        local = load(network(), server.dispatch(client))
        replies[client] = state_of(train(local, blobs(128, number), rate=1e-4))
    server.fold(replies, {client: 1 + number for number, client in enumerate(clients)})
    return replies


def outside(server, name, tensor):
    return np.delete(tensor.ravel(), server.region.get(name, []))


def test_the_warm_up_is_plain_and_then_the_smallest_weights_become_the_region(module):
    server = TraMark(module, class_triggers(0), warm_up=1)
    assert zkcred.digest(server.dispatch("a")) == zkcred.digest(module.state_dict())
    with pytest.raises(MalformedInput, match="warm-up is not over"):
        server.finish()
    play_round(server, "ab")
    assert server.region.keys() == {
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
        "3.weight",
        "3.bias",
        "5.weight",
    }
    for name, places in server.region.items():
        sizes = np.abs(server.base[name])
        assert len(places) == sizes.size // 100
        assert sizes.flat[places].max() <= outside(server, name, sizes).min()


def test_injection_changes_the_region_alone_and_leaves_the_caller_as_it_was(module):
    before, generator = zkcred.digest(module.state_dict()), torch.get_rng_state()
    server = TraMark(module, class_triggers(0), warm_up=0)
    copy = server.dispatch("a")
    assert zkcred.digest(server.dispatch("a")) == zkcred.digest(copy) != before
    for name, tensor in server.base.items():
        assert np.array_equal(outside(server, name, copy[name]), outside(server, name, tensor))
    assert zkcred.digest(module.state_dict()) == zkcred.digest(server.base) == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_aggregation_averages_outside_the_region_and_keeps_each_clients_own_inside(module):
    server = TraMark(module, class_triggers(0), warm_up=0)
    replies = {
        client: {
            name: tensor + np.asarray(step * 1e-5, tensor.dtype)
            for name, tensor in server.dispatch(client).items()
        }
        for client, step in (("a", 1), ("b", 5))
    }
    former = server.base
    assert server.fold(replies, {"a": 3, "b": 1}) == ["a", "b"]
    for client, reply in replies.items():
        copy, places = server.dispatch(client)["3.weight"], server.region["3.weight"]
        assert np.array_equal(copy.flat[places], reply["3.weight"].flat[places])
        assert outside(server, "3.weight", copy - former["3.weight"]) == pytest.approx(
            2e-5, rel=0.01
        )
    assert np.array_equal(server.base["3.weight"].flat[places], former["3.weight"].flat[places])


def test_each_copy_verifies_on_unseen_triggers_and_keeps_its_task(module):
    server = TraMark(module, class_triggers(0), warm_up=0)
    for clients in ("ab", "ac"):
        play_round(server, clients)
    assert server.finish() is None
    copies, unseen = {client: server.dispatch(client) for client in "abc"}, class_triggers(1)
    assert unseen.verification_rate(module, copies) == 1
    assert unseen.verification_rate(module, {"a": copies["b"], "b": copies["c"]}) == 0
    assert all(accuracy(load(network(), copy), blobs(500, 7)) > 95 for copy in copies.values())
    with pytest.raises(MalformedInput, match="finished"):
        server.fold(copies)


def test_coded_triggers_serve_more_clients_than_classes_with_leads_and_then_a_certificate(
    module, tmp_path
):
    registry, clients = seeded_registry(tmp_path / "registry"), "abcde"
    registry.enroll_many(list(clients))
    triggers = CodedTriggers(registry, name="run", inputs=blobs(1024, 3).x, max_cost=0.03)
    server = TraMark(module, triggers, warm_up=0)

    def trace(copy, release):
        suspect = load(network(), copy)
        return blackbox.trace(
            registry, lambda x: logits(suspect, x).argmax(1), release=release, labels=True
        )

    replies = play_round(server, clients)
    during = trace(replies["e"], "run-rounds")
    assert (during.verdict, names(during.leads)) == (tracing.Verdict.LEAD, ["e"])
    registry.revoke("b")
    with pytest.raises(MalformedInput, match="revoked"):
        server.dispatch("b")
    assert server.fold({"b": replies["b"]}) == []
    assert server.finish().name == "run"
    final = server.dispatch("d")
    assert names(trace(final, "run").accused) == names(registry.trace(final).accused) == ["d"]
    assert trace(replies["e"], "run").verdict == tracing.Verdict.NO_EVIDENCE
    with pytest.raises(MalformedInput, match="is taken"):
        CodedTriggers(registry, name="run", inputs=blobs(1024, 3).x)


def test_the_marks_of_a_certified_release_are_kept_out_of_the_base(module, tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll("a")
    earlier = registry.release(module.state_dict(), name="v1").issue("a")
    triggers = CodedTriggers(registry, name="run", inputs=blobs(512, 3).x)
    with pytest.raises(UnsupportedModel, match="marks of v1"):
        TraMark(load(network(), earlier), triggers, warm_up=2)
    server = TraMark(module, triggers, warm_up=2)
    server.dispatch("a")
    with pytest.raises(UnsupportedModel, match="marks of v1"):
        server.fold({"a": earlier})
    assert zkcred.digest(server.base) == zkcred.digest(module.state_dict())


def test_a_run_that_folded_nothing_releases_nothing(module, tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    triggers = CodedTriggers(registry, name="run", inputs=blobs(512, 3).x)
    with pytest.raises(MalformedInput, match="has folded no reply"):
        TraMark(module, triggers, warm_up=1).finish()
    assert not registry.releases()


def test_a_bad_reply_leaves_the_round_as_it_was(module):
    server = TraMark(module, class_triggers(0), warm_up=0)
    copy = server.dispatch("a")
    for replies, message in [
        ({"a": copy | {"5.bias": np.full(CLASSES, np.nan)}}, "NaN"),
        ({"a": {"5.bias": copy["5.bias"]}}, "lacks the tensor"),
        ({"a": copy, "b": copy}, "sent no model"),
    ]:
        with pytest.raises(MalformedInput, match=message):
            server.fold(replies)
    assert server.round == 1
    assert zkcred.digest(server.dispatch("a")) == zkcred.digest(copy)


def test_what_cannot_be_marked_is_refused(module):
    with pytest.raises(UnsupportedModel, match="use CodedTriggers"):
        TraMark(module, class_triggers(0, "abcde"), warm_up=0)
    with pytest.raises(UnsupportedModel, match="holds no weight"):
        TraMark(module, class_triggers(0), warm_up=0, region=1e-6)
    with pytest.raises(MalformedInput, match="no triggers"):
        TraMark(module, class_triggers(0), warm_up=3).dispatch("z")
    blind = TraMark(
        nn.Linear(WIDTH, 2, bias=False),
        ClassTriggers({"a": np.zeros((2, WIDTH))}),
        warm_up=0,
        region=0.5,
    )
    with pytest.raises(UnsupportedModel, match="withheld"):
        blind.dispatch("a")


def test_a_run_resumes_where_it_stopped_with_each_clients_own_region(module, tmp_path):
    def server(**options):
        return TraMark(module, class_triggers(0), warm_up=1, folder=tmp_path / "run", **options)

    first = server()
    for _ in range(2):
        play_round(first, "ab")
    sent = first.dispatch("a")
    with pytest.raises(MalformedInput, match="pass resume=True"):
        server()
    second = server(resume=True)
    assert (second.round, zkcred.digest(second.dispatch("a"))) == (3, zkcred.digest(sent))
    assert server(resume=True).fold({"a": sent}) == ["a"]
    with pytest.raises(MalformedInput, match="another process"):
        first.dispatch("b")


def test_coded_triggers_resume_from_a_backup_of_their_registry(module, tmp_path):
    def server(registry, **options):
        triggers = CodedTriggers(registry, name="run", inputs=blobs(1024, 3).x, capacity=2)
        return TraMark(module, triggers, warm_up=0, **options)

    registry = seeded_registry(tmp_path / "registry")
    registry.enroll("a")
    first = server(registry)
    first.fold({"a": first.dispatch("a")})
    sent, head = first.dispatch("a"), registry.backup(tmp_path / "backup")
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=head)
    second = server(restored, resume=True)
    assert (second.round, zkcred.digest(second.dispatch("a"))) == (2, zkcred.digest(sent))
