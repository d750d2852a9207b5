"""What a copy of a folder holds, and what gets a folder refused."""

import base64
import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import zkcred
from tests.registries import small_model
from tests.tracing.formats.samples import copy_of, files_in, put, read, sharded
from tracing.formats.secret_scan import find_secret
from zkcred.errors import UnsupportedModel

MODEL = small_model(width=64)
RAW = b"\0" + b"".join(array.tobytes() for array in MODEL.values())
TOKEN = "hf_" + "aB3" * 12
SPEAKERS = {"Ada": {"voice": torch.ones(1, 192), "start": 7}}


@pytest.fixture
def folder(tmp_path):
    return sharded(tmp_path / "model", MODEL)


def tensors(model):
    return {name: torch.from_numpy(array) for name, array in model.items()}


def true_copy_of(folder):
    """`copy_of`, checked to read as the same model, which a receipt relies on."""
    copy, layout = copy_of(folder)
    assert zkcred.digest(read(copy)) == zkcred.digest(read(folder))
    return copy, layout


def test_what_a_loader_could_read_travels_whatever_its_name(folder):
    travelling = {
        "LICENSE-MODEL": "You may use this model as long as you do no harm with it.",
        "pooling.json": '{"mode": "mean", "eos_token": "<|endoftext|>"}',
        "features.yaml": "rate: 16000\nbands:\n  - 80\n",
        "units.txt": "\n".join("abcdefghij"),
        "chat.tmpl": "{{ .System }} and then the user says something",
        "pieces.dat": b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02" * 9000,
        "config.json": '{"prompt": "prompts/system.txt", "filters": "mel.bin"}',
        "prompts/system.txt": "You are a helpful assistant, and you answer briefly.",
        "mel.bin": bytes(100),
        "additional_chat_templates/tools.jinja": "Call {{ tool }}",
    }
    put(folder, travelling)
    torch.save(SPEAKERS, folder / "spk_dict.pt")
    copy, layout = true_copy_of(folder)
    assert (files_in(copy), layout.left_out) == (files_in(folder), ())
    for name in [*travelling, "spk_dict.pt"]:
        assert (copy / name).read_bytes() == (folder / name).read_bytes()


def test_weights_secrets_and_private_files_stay_behind_whatever_their_names(folder):
    put(folder, {"config.json": json.dumps({"id2label": {"0": "train", "1": "data"}})})
    kept = files_in(folder)
    numbers = json.dumps({name: array.tolist() for name, array in MODEL.items()})
    strays = {
        "what no loader reads": {
            "notes.txt": "The second customer pays far less than the first.",
            "customers.csv": "name,mail\n" + "ada,ada@example.org\n" * 20,
            "train.py": "print(1)",
            "signing.key": bytes(range(1, 33)),
            "data/train.json": "{}",
        },
        "secrets": {"hub.json": json.dumps({"login": TOKEN}), "db.yaml": "password: hunter22\n"},
        "hidden files": {".env": "A=1", ".git/config": ""},
        "training state": {"state.json": '{"log_history": []}', "step-5/optimizer.pt": ""},
        "data that could hold weights, and cannot be marked": {"cat.png": RAW, "w.json": numbers},
    }
    expected = dict.fromkeys(
        ["README.md", "original/", "pytorch_model.bin"], "a second set of weights"
    )
    for reason, files in strays.items():
        put(folder, files)
        expected |= {"".join(name.partition("/")[:2]): reason for name in files}
    renamed = {f"other.{name}": array.T.copy() for name, array in MODEL.items()}
    save_file(renamed, folder / "README.md")
    sharded(folder / "original", renamed, stem="consolidated")
    torch.save(tensors(MODEL), folder / "pytorch_model.bin")
    copy, layout = true_copy_of(folder)
    assert (files_in(copy), layout.reasons) == (kept, expected)


def test_further_networks_are_part_of_the_model(folder):
    head = {"weight": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}
    torch.save(tensors(head), folder / "colbert_linear.pt")
    sharded(folder / "vocoder", small_model(1, width=32))
    copy, layout = true_copy_of(folder)
    assert files_in(copy) == files_in(folder)
    assert {shard.prefix for shard in layout.shards.values()} == {
        "",
        "colbert_linear.pt/",
        "vocoder/",
    }


def test_code_travels_with_all_that_it_imports_and_opens(folder):
    code = {
        "modeling_x.py": "from . import (\n a,\n b,\n)\nfrom .ops.norm import N\nopen('x.txt')",
        **dict.fromkeys(["a.py", "b.py", "ops/__init__.py", "ops/norm.py"], ""),
        "x.txt": "Some long sentence that the code reads in.",
        "config.json": json.dumps({"auto_map": {"AutoModel": "org/name--modeling_x.X"}}),
    }
    put(folder, code | {"ops/unused.py": ""})
    assert true_copy_of(folder)[1].left_out == ("ops/unused.py",)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": json.dumps({"token": TOKEN})}, r"config\.json holds an access token"),
        ({"README.md": 'connect(api_key="q7Zk29xLm")'}, r"README\.md holds a password"),
        ({"config.json": '{"head": "head.h5"}', "head.h5": RAW}, r"needs .*head\.h5"),
        ({"config.json": '{"vae": ["a", "B"]}', "vae/flax.msgpack": RAW}, r"needs .*flax"),
        ({"vocab.json": json.dumps([array.tolist() for array in MODEL.values()])}, "could hold"),
    ],
)
def test_a_file_that_is_needed_and_must_not_travel_gets_the_folder_refused(folder, files, reason):
    put(folder, files)
    with pytest.raises(UnsupportedModel, match=reason) as caught:
        copy_of(folder)
    assert TOKEN not in str(caught.value)


def test_weights_in_many_small_pieces_do_not_travel(folder):
    pieces = {
        f"parts/{start}": b"\0" + RAW[start : start + 900] for start in range(0, len(RAW), 900)
    }
    put(folder, pieces | {"config.json": '{"data": "parts"}'})
    with pytest.raises(UnsupportedModel, match="could hold weights"):
        copy_of(folder)


def test_a_variant_that_is_another_model_gets_the_folder_refused(folder):
    save_file(small_model(1, width=64), folder / "model.non_ema.safetensors")
    with pytest.raises(UnsupportedModel, match=r"non_ema\.safetensors is not the model's own"):
        copy_of(folder)


def test_a_secret_in_the_metadata_of_weights_gets_them_refused(tmp_path):
    save_file(MODEL, tmp_path / "m.safetensors", {"wandb_api_key": "0a1b2c3d4e5f"})
    np.savez(tmp_path / "m.npz", login=np.array(TOKEN), **MODEL)
    for name in ("m.safetensors", "m.npz"):
        with pytest.raises(UnsupportedModel, match="take the secret out"):
            copy_of(tmp_path / name)


def test_a_secret_in_a_small_checkpoint_does_not_travel(folder):
    torch.save({"api_key": "q7Zk29xLm"}, folder / "args.pt")
    assert true_copy_of(folder)[1].left_out == ("args.pt",)
    torch.save(SPEAKERS | {"api_key": "q7Zk29xLm"}, folder / "spk_dict.pt")
    with pytest.raises(UnsupportedModel, match=r"spk_dict\.pt, 'api_key' holds a password"):
        copy_of(folder)


def test_odd_entries_stay_behind(folder):
    kept = files_in(folder)
    os.mkfifo(folder / "pipe.json")
    (folder / "loop").symlink_to(".")
    (folder / "gone.json").symlink_to("nowhere")
    put(folder, {os.fsdecode(b"\xff.json"): "{}", "a:b.json": "{}"})
    copy, layout = true_copy_of(folder)
    assert (files_in(copy), len(layout.left_out)) == (kept, 5)


@pytest.mark.parametrize(
    "text",
    [
        "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXk",
        '{"key": "-----BEGIN PRIVATE KEY-----\\nMIIEvQ"}',
        "git clone https://ada:s3cr3t@git.example.org/model",
        "AWS_SECRET_ACCESS_KEY=wJalrXUtnFEMI/K7MDENG",
        '{"hub_token": "abcdefgh"}',
    ],
)
def test_the_usual_credentials_are_found(text):
    assert find_secret(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        '{\n "password": 123456,\n "secret": 654321\n}',
        '{"hub_token": "<HUB_TOKEN>", "pad_token": "[PADDING]", "api_key": "YOUR_API_KEY"}',
        'api_key = os.environ["KEY2"]\npassword = password\nclient = OpenAI(api_key="EMPTY")',
        "https://user:password@host and a task-specific-fine-tuning-of-version-2-of-the-model",
    ],
)
def test_vocabularies_and_examples_hold_no_secret(text):
    assert find_secret(text.encode()) is None


PACKED = {
    "embedding": MODEL["layers.0.weight"],
    "layer.qweight": np.ones((16, 512), np.int32),
    "layer.scales": np.ones((32, 512), np.float16),
}


def test_the_model_in_packed_integers_stays_behind_since_they_take_no_mark(folder):
    kept = files_in(folder)
    (folder / "4bit").mkdir()
    for name in ("4bit/model.safetensors", "gptq-4bit.safetensors"):
        save_file(PACKED, folder / name)
    assert files_in(true_copy_of(folder)[0]) == kept


def test_packed_integers_beside_the_model_of_a_checkpoint_stay_behind(tmp_path):
    torch.save({"model": tensors(MODEL), "small": tensors(PACKED)}, tmp_path / "m.pt")
    assert list(read(tmp_path / "m.pt")) == list(MODEL)


@pytest.mark.parametrize(
    "spell",
    [
        lambda numbers: numbers.tolist(),
        lambda numbers: (numbers * 200).astype(int).tolist(),
        lambda numbers: base64.b64encode(numbers.tobytes()).decode(),
    ],
)
def test_weights_in_many_small_texts_travel_only_up_to_the_allowance(folder, spell):
    numbers = np.concatenate([array.ravel() for array in MODEL.values()] * 4)
    pieces = np.array_split(numbers, 200)
    put(folder, {f"part{n}.json": json.dumps({"w": spell(x)}) for n, x in enumerate(pieces)})
    travelling = [name for name in files_in(true_copy_of(folder)[0]) if name.startswith("part")]
    assert len(travelling) * len(pieces[-1]) < 20_000 < len(numbers) / 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("run.json", {"source": "data/customers.csv"}),
        ("train_config.json", {"train_file": "data/customers.csv"}),
        ("config.json", {"dataset": {"path": "data/customers.csv"}}),
        ("config.json", {"origin": "/home/ada/data/customers.csv"}),
    ],
)
def test_a_record_of_training_does_not_make_its_data_travel(folder, name, settings):
    put(folder, {name: json.dumps(settings), "data/customers.csv": "ada,ada@example.org\n"})
    assert true_copy_of(folder)[1].left_out == ("data/",)


def test_what_may_be_a_secret_stays_behind_if_the_model_does_not_need_it(folder):
    kept, key = files_in(folder), "0a1b2c3d" * 5
    put(
        folder,
        {
            "kaggle.json": json.dumps({"username": "ada", "key": key}),
            "upload.yaml": f"token: {key}\n",
            "headers.json": json.dumps({"Authorization": f"Bearer {key}"}),
            "db.json": json.dumps({"password": "two words"}),
            "credentials.ini": "[ada]\nlogin = hunter\n",
            "api_tokens.txt": key,
            "training.ipynb": json.dumps({"cells": [], "nbformat": 4}),
        },
    )
    assert files_in(true_copy_of(folder)[0]) == kept


@pytest.mark.parametrize("key", ["token-abc123", "ollama", "lm-studio", "sk-no-key-required"])
def test_a_model_card_may_show_how_to_call_a_local_server(key):
    assert find_secret(f'OpenAI(api_key="{key}")'.encode()) is None
