"""The architecture and the tokenizer of a release's folder. No code from the folder is run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import transformers

from ml_adapters.llm.passages import Vocabulary
from ml_adapters.pytorch.outputs.network import Network, pretrained_network, spread_carrier
from ml_adapters.pytorch.training import Device
from tracing.carriers.interface import Carrier
from tracing.formats import Layout
from zkcred.errors import MalformedInput, UnsupportedModel

# Settings with these words can choose code to load, or change how the weights are stored.
_UNSAFE = ("implementation", "kernels", "kernel_config", "auto_map", "quantization", "custom")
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
        settings = _safe(msgspec.json.decode(text.decode("utf-8-sig"), type=dict[str, Any]))
        kind = settings.pop("model_type", None)
        if kind not in transformers.CONFIG_MAPPING:
            raise UnsupportedModel(
                f"transformers does not know the model type {kind!r}; upgrade it, or pass the "
                "module to ml_adapters.pytorch.trace_outputs"
            )
        return transformers.AutoConfig.for_model(kind, **settings)
    except (ValueError, TypeError, RecursionError) as error:
        raise MalformedInput(f"the model's config.json cannot be used: {error}") from error


def _safe(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _safe(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not name.startswith("_") and not any(word in name for word in _UNSAFE)
    }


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
    with _quiet(), pretrained_network(kind, config, spread_carrier(carrier), device) as network:
        yield network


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
