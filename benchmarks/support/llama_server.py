"""Serve a Llama's weights with llama.cpp's own `llama-server`, on loopback."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import numpy as np

from benchmarks.support import llama_cpp
from benchmarks.support.exports import write_gguf
from zkcred.arrays import Model

_SLOTS, _CONTEXT = 16, 512
_START_SECONDS = 120


def to_served_gguf(state: Model, folder: Path, path: Path) -> Path:
    """An F16 file of `state`, with the settings and the tokenizer of SmolLM2's `folder`."""
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    numbers = tokenizer["model"]["vocab"]
    kinds = np.full(len(numbers), gguf.TokenType.NORMAL)
    kinds[[token["id"] for token in tokenizer["added_tokens"]]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    writer.add_token_types(kinds.tolist())
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    return write_gguf(writer, state, "llama", "F16", config["num_attention_heads"], path)


@contextmanager
def served(model: Path) -> Iterator[str]:
    """Run the server on one thread, and give the root of its API."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --no-webui --threads 1 --cache-ram 0"
    slots = f"--parallel {_SLOTS} --ctx-size {_SLOTS * _CONTEXT}"
    command = [llama_cpp.program("llama-server"), "-m", model, *options.split(), *slots.split()]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as server:
        try:
            _wait_for(server, f"http://127.0.0.1:{port}/health")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _wait_for(server: subprocess.Popen, url: str) -> None:
    for _ in range(10 * _START_SECONDS):
        if server.poll() is not None:
            break
        with suppress(OSError), urllib.request.urlopen(url):
            return
        time.sleep(0.1)
    raise RuntimeError("llama-server did not start")
