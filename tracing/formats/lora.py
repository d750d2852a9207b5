"""What a model's own files say of it: how PEFT scales its adapter, and which parent it has."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from zkcred.errors import MalformedInput, UnsupportedModel

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model"
# Under these, the merged model is not the parent plus a scaled product of the two factors.
_UNSUPPORTED = (
    "use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config",
    "kasa_config", "layer_replication", "megatron_config", "monteclora_config", "target_parameters",
)  # fmt: skip
_LEAVE_THE_PARENT = (True, False, "gaussian", "eva", "orthogonal")  # ways to start the factors
_NAMED_PARENTS = {
    _CONFIG: r'"base_model_name_or_path"\s*:\s*"([^"]+)"',
    "README.md": r"""\A---\s(?:(?!^---).)*?^base_model:(?:\s*^ *-)?[ \['"]*([\w./-]+)""",
    "config.json": r'"_name_or_path"\s*:\s*"([^"]+)"',
}
_MOST_READ = 1 << 16


class AdapterConfig(msgspec.Struct, frozen=True):
    """The settings of PEFT's `LoraConfig` that decide what an adapter adds, with its defaults."""

    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    fan_in_fan_out: bool = False

    def scaling(self, module: str, rank: int) -> float:
        """The factor on `up @ down`. `module` is the start of the factors' names."""
        key = module.removeprefix("base_model.model.").rstrip(".")
        alphas = (self.alpha_pattern or {}).items()
        matching = (alpha for pattern, alpha in alphas if re.match(rf"(.*\.)?({pattern})$", key))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(model: Path) -> AdapterConfig | None:
    """The settings in or beside `model`, if there are any. Other methods than LoRA are refused."""
    # They apply only to weights with the name that PEFT gives them, and not to a merged model.
    weights = next(model.glob(f"{_WEIGHTS}.*"), model) if model.is_dir() else model
    path = weights.with_name(_CONFIG) if weights.stem == _WEIGHTS else None
    if path is None or not path.is_file():
        return None
    try:
        settings = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
        config = msgspec.convert(settings, AdapterConfig)
        config.scaling("", 1)  # compiles the patterns
    except (ValueError, re.error) as error:
        raise MalformedInput(f"{path} is not a valid PEFT configuration: {error}") from error
    causes = [f"{name}={settings[name]!r}" for name in _UNSUPPORTED if settings.get(name)]
    if (method := settings.get("peft_type", "LORA")) != "LORA":
        causes.append(f"peft_type={method!r}")
    if (start := settings.get("init_lora_weights", True)) not in _LEAVE_THE_PARENT:
        causes.append(f"init_lora_weights={start!r}")
    if causes:
        raise UnsupportedModel(
            f"{path} has {causes[0]}, and only plain LoRA adapters can be marked; merge it into "
            "its parent (in PEFT, merge_and_unload), and release that model with --parent"
        )
    return config


def named_parent(model: Path) -> str | None:
    """The model that the files of a folder say it was made from."""
    for name, pattern in _NAMED_PARENTS.items():
        if (model / name).is_file():
            with (model / name).open(encoding="utf-8-sig", errors="replace") as file:
                found = re.search(pattern, file.read(_MOST_READ), re.MULTILINE | re.DOTALL)
            if found:
                return found[1]
    return None
