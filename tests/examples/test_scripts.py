import random
import socket

import pytest

from examples import huggingface_customers, pytorch_loop
from tests.seeds import shifted


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))


@pytest.fixture(autouse=True)
def seeded_registry_keys(monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", random.Random(shifted(0)).randbytes)


def test_the_pytorch_loop_learns_and_traces_both_leaks(tmp_path, capsys):
    pytorch_loop.main(tmp_path)
    accuracy, local, final = capsys.readouterr().out.splitlines()
    assert float(accuracy.split()[-1]) > 0.8
    assert local.endswith("uncertified-lead ['bob']")
    assert final.endswith("certified-attribute ['carol']")


def test_two_customers_who_merge_their_hugging_face_copies_are_named(tmp_path, capsys):
    huggingface_customers.main(tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("Receipt filed") == 3
    assert printed.endswith("certified-attribute ['acme', 'initech']\n")
