"""The architecture and the tokenizer of a release's folder. No code from the folder is run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from torch import Tensor
from torch.nn.modules import module as torch_modules

from ml_adapters.llm.passages import Vocabulary
from ml_adapters.pytorch.outputs.network import Network, pretrained_network, spread_carrier
from ml_adapters.pytorch.training import Device
from tracing.carriers.interface import Carrier
from tracing.formats import Layout
from tracing.formats.damage import parsed
from tracing.models import describe
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel

# Settings with these words can choose code to load, name a model to download, change how the
# weights are stored, or fill the memory with the names of labels.
_UNSAFE = (
    "implementation",
    "kernels",
    "kernel_config",
    "auto_map",
    "custom",
    "backbone",
    "quantization",
    "num_labels",
)
# A judge takes a configuration from evidence, so it must not ask for much more than the base.
_MOST_LAYERS = 1024
_MOST_GROWTH = 4  # over the base, since tied tensors are made apart, and fused ones may be split
_SPARE_TENSORS, _SPARE_NUMBERS = 1024, 1 << 28  # for masks and tables that no file holds
_TOKENIZER_FILES = (
    "token",
    "vocab",
    "merges",
    "special",
    "added",
    "chat_template",
    "spiece",
    "sent",
)


class TextFiles:
    """A release's configuration and tokenizer, and the bytes of each that a case stores."""

    def __init__(self, layout: Layout | None, release: str) -> None:
        if layout is None or "config.json" not in layout.side_files:
            raise UnsupportedModel(
                f"{release} is not a whole Hugging Face model's folder, so its architecture is "
                "unknown; in Python, pass the module to ml_adapters.pytorch.trace_outputs"
            )
        self.config_json = layout.side_files["config.json"]
        self.config = read_config(self.config_json)
        self.tokenizer = _open_tokenizer(layout, self.config)
        self.tokenizer_json: bytes = self.tokenizer.backend_tokenizer.to_str().encode()
        self.vocabulary = Vocabulary(self.tokenizer_json, self.config)


def read_config(text: bytes) -> Any:
    try:
        settings = _safe(_decoded(text))
        kind = settings.pop("model_type", None)
        if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
            return parsed(lambda: transformers.AutoConfig.for_model(kind, **settings))
    except (MalformedInput, ValueError, RecursionError) as error:
        raise MalformedInput(f"the model's config.json cannot be used: {error}") from error
    raise UnsupportedModel(
        f"transformers does not know the model type {kind!r}; upgrade it, or pass the "
        "module to ml_adapters.pytorch.trace_outputs"
    )


def _decoded(text: bytes) -> dict[str, Any]:
    """JSON has no infinity, so transformers writes it bare or as {"__float__": "Infinity"}."""

    def untagged(value: dict[str, Any]) -> Any:
        tag = value.get("__float__")
        return float(tag) if isinstance(tag, str) else value

    settings = json.loads(text.decode("utf-8-sig"), object_hook=untagged)
    if not isinstance(settings, dict):
        raise MalformedInput("it is not a JSON object")
    return settings


def _safe(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in settings.items():
        if name.endswith(("layer", "layers")) and isinstance(value, int) and value > _MOST_LAYERS:
            raise MalformedInput(f"{name[:100]!r} is over the limit of {_MOST_LAYERS:,}")
        if not name.startswith("_") and not any(word in name for word in _UNSAFE):
            kept[name] = _safe(value) if isinstance(value, dict) else value
    return kept


def writes_text(config: Any) -> bool:
    """Whether the folder is of a causal language model. Any other is asked for embeddings."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return isinstance(causal, type) and causal.__name__ in (config.architectures or [])


@contextmanager
def open_network(config: Any, carrier: Carrier, api: str, device: Device) -> Iterator[Network]:
    kinds = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if api == "embeddings":
        kinds = transformers.MODEL_MAPPING
    kind = kinds.get(type(config), None)
    if not isinstance(kind, type) or config.is_encoder_decoder:
        raise UnsupportedModel(
            f"a {config.model_type} model cannot be traced through the {api} API; "
            "in Python, pass the module to ml_adapters.pytorch.trace_outputs"
        )
    spread = spread_carrier(carrier)
    with _quiet(), ExitStack() as opened:
        with _no_larger_than(spread.context.base):
            network = opened.enter_context(pretrained_network(kind, config, spread, device))
        yield network


@contextmanager
def _no_larger_than(base: Model) -> Iterator[None]:
    """Stop the loader while it lays a model out, before it gives the tensors any memory."""
    specs = describe(base).values()
    tensors = _MOST_GROWTH * len(specs) + _SPARE_TENSORS
    numbers = _MOST_GROWTH * sum(spec.size for spec in specs) + _SPARE_NUMBERS

    def count(module: Any, name: str, tensor: Tensor | None) -> None:
        nonlocal tensors, numbers
        if tensor is not None and tensor.is_meta:
            tensors, numbers = tensors - 1, numbers - tensor.numel()
        if min(tensors, numbers) < 0:
            raise MalformedInput("the model's config.json describes a far larger one than the base")

    with (
        torch_modules.register_module_parameter_registration_hook(count),
        torch_modules.register_module_buffer_registration_hook(count),
    ):
        yield


def _open_tokenizer(layout: Layout, config: Any) -> Any:
    with TemporaryDirectory() as folder, _quiet():
        for name, content in layout.side_files.items():
            if name.startswith(_TOKENIZER_FILES) and Path(name).name == name:
                Path(folder, name).write_bytes(content)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )
        except (OSError, ValueError, TypeError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedModel(f"the release's tokenizer cannot be loaded: {cause}") from error
    # Without its files, transformers makes a tokenizer of the special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):
        raise UnsupportedModel("the release's folder has no tokenizer, such as a tokenizer.json")
    return tokenizer


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep the loader's bars and reports off the terminal."""
    logging: Any = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
