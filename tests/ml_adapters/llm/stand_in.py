"""Tiny models as Hugging Face folders, and a server on loopback that answers as real ones do."""

import json
import random
import threading
from collections.abc import Callable
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import numpy as np
import tokenizers
import torch
import transformers

from ml_adapters.llm import prompts
from ml_adapters.pytorch import as_tensor
from tests.seeds import shifted

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"


def sample_texts():
    chooser = random.Random(0)
    return [*islice(prompts.requests(chooser), 500), *islice(prompts.openings(chooser), 500)]


def byte_level_tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<s>", "</s>"], show_progress=False
    )
    inner.train_from_iterator(sample_texts(), trainer)
    return wrapped(inner)


def word_tokenizer():
    """A random model's text splits into the tokens that it wrote only if they are whole words."""
    words = sorted({f"▁{word}" for text in sample_texts() for word in text.split()})
    numbers = {word: number for number, word in enumerate(["<s>", "</s>", "?", *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
    inner.add_special_tokens(["<s>", "</s>"])
    return wrapped(inner)


def wrapped(inner):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE
    )


def save_model(folder, kind="llama", seed=0, tokenizer=byte_level_tokenizer, width=96):
    torch.manual_seed(shifted(seed))
    words = tokenizer()
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "vocab_size": len(words), "initializer_range": 0.08}
    if kind == "bert":
        model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    else:
        config = transformers.LlamaConfig(**sizes, bos_token_id=0, eos_token_id=1)
        model = transformers.LlamaForCausalLM(config)
        model.lm_head.weight.data *= 3  # about as sure of itself as a trained model
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return model.eval(), words


@dataclass
class StandIn:
    """`dialect` is "llama.cpp", "vLLM" or "OpenAI", which give log-probabilities in their ways."""

    model: torch.nn.Module
    words: transformers.PreTrainedTokenizerFast
    dialect: str = "llama.cpp"
    routes: tuple = ("models", "completions", "chat/completions", "embeddings")
    most_top: int = 20  # with 0, a request for log-probabilities is ignored
    temperature: float | None = None  # that it uses whatever was asked for
    hidden_prompt: str = ""
    pooling: str = "mean"
    fail_after: float = np.inf  # requests
    tamper: Callable | None = None  # changes a reply, given its number; may return another status
    raw_reply: tuple | None = None  # a status, headers and a body
    seen: list = field(default_factory=list)  # the headers and the body of each request
    generator: torch.Generator = field(default_factory=lambda: torch.manual_seed(shifted(1)))

    def holding(self, weights):
        self.model = deepcopy(self.model)
        self.model.load_state_dict({name: as_tensor(value) for name, value in weights.items()})
        return self

    def reply(self, route, request):
        if route not in self.routes:
            return 404, {"error": "no such route"}
        if len(self.seen) > self.fail_after:
            return 402, {"error": "out of credit"}
        if route == "models":
            return 200, {"data": [{"id": "suspect"}]}
        if self.dialect == "OpenAI" and {"top_k", "return_tokens_as_token_ids"} & request.keys():
            return 400, {"error": "unknown argument"}
        status, reply = self.answer(route, request)
        if self.tamper:
            status = self.tamper(len(self.seen), reply) or status
        return status, reply

    def answer(self, route, request):
        if route == "embeddings":
            return 200, self.embed(self.words(request["input"])["input_ids"])
        chat = route != "completions"
        top = request.get("top_logprobs" if chat else "logprobs", 0)
        if 0 < self.most_top < top:
            return 400, {"error": f"at most {self.most_top} log-probabilities"}
        text = request.get("prompt")
        if chat:
            hidden = (
                [{"role": "system", "content": self.hidden_prompt}] if self.hidden_prompt else []
            )
            text = self.words.apply_chat_template(hidden + request["messages"], tokenize=False)
        tokens = self.words(text, add_special_tokens=not chat)["input_ids"]
        return 200, self.complete(tokens, request, chat, min(top, self.most_top))

    @torch.no_grad()
    def embed(self, tokens):
        states = self.model(torch.tensor([tokens]))[0][0]
        vector = states.mean(0) if self.pooling == "mean" else states[0]
        data = [{"embedding": (vector / vector.norm()).tolist()}]
        return {"data": data, "usage": {"prompt_tokens": len(tokens)}}

    @torch.no_grad()
    def complete(self, prompt, request, chat, top):
        temperature = request["temperature"] if self.temperature is None else self.temperature
        given, steps = [], []
        while len(given) < min(request["max_tokens"], 24) and 1 not in given:
            logits = self.model(torch.tensor([prompt + given]), use_cache=False).logits
            logs = logits[0, -1].log_softmax(0)
            chances = (logs / max(temperature, 1e-9)).softmax(0)
            given.append(int(torch.multinomial(chances, 1, generator=self.generator)))
            tokens = [given[-1], *logs.topk(top).indices.tolist()]
            chosen, *rivals = (self.entry(token, logs, request) for token in tokens)
            steps.append(chosen | {"top_logprobs": rivals})
        text = self.words.decode(given, skip_special_tokens=True)
        choice = {"message": {"content": text}} if chat else {"text": text}
        choice["finish_reason"] = "stop" if 1 in given else "length"
        choice["logprobs"] = {"content": steps} if top else None
        if top and self.dialect != "llama.cpp" and not chat:
            tops = [{e["token"]: e["logprob"] for e in step["top_logprobs"]} for step in steps]
            choice["logprobs"] = {"tokens": [step["token"] for step in steps], "top_logprobs": tops}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(given)}
        return {"choices": [choice], "usage": usage}

    def entry(self, token, logs, request):
        entry, inner = {"logprob": float(logs[token])}, self.words.backend_tokenizer
        if self.dialect == "llama.cpp":
            return entry | {"token": inner.decode([token]), "id": token}
        if request.get("return_tokens_as_token_ids"):
            return entry | {"token": f"token_id:{token}"}
        return entry | {"token": inner.decode([token], skip_special_tokens=False)}


@contextmanager
def serving(stand_in):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = json.loads(body or "{}")
            stand_in.seen.append((dict(self.headers), request))
            status, reply = stand_in.reply(self.path.removeprefix("/v1/"), request)
            encoded = status, {}, json.dumps(reply).encode()
            status, headers, content = stand_in.raw_reply or encoded
            self.send_response(status)
            for name, value in {"content-length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # the client may hang up
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()
