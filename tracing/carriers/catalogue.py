"""Every kind of carrier, by the name that a release stores. Each is imported when first opened."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from tracing.carriers.interface import Carrier, Context, Plan
from tracing.codes import Scheme
from tracing.formats.lora import read_adapter_config
from zkcred.arrays import Model
from zkcred.errors import MalformedInput

CARRIERS = {
    "spread": "tracing.carriers.spread.carrier:SpreadCarrier",
    "function": "tracing.carriers.function.carrier:FunctionCarrier",
    "scale": "tracing.carriers.scale:ScaleCarrier",
    "feature": "tracing.carriers.feature:FeatureCarrier",
    "trigger": "tracing.carriers.trigger:TriggerCarrier",
    "rounds": "tracing.carriers.rounds.carrier:RoundsCarrier",
}


def open_carrier(kind: str, context: Context) -> Carrier:
    if kind not in CARRIERS:
        raise MalformedInput(f"the carrier {kind!r} is unknown to this version; upgrade zkcred")
    carrier: Carrier = resolve_name(CARRIERS[kind])(context)
    return carrier


def spread_plan(
    scheme: Scheme,
    exclude: Sequence[str] = (),
    strength: float = 1,
    parent: Model | None = None,
    source: Path | None = None,
) -> Plan:
    """The default carrier. `exclude` holds glob patterns of tensors to leave unmarked.

    `source` is the base's file or folder, where an adapter has its configuration.
    """
    from tracing.carriers.spread.fitting import fit

    config = None if source is None else read_adapter_config(source)
    fitting = partial(fit, exclude=exclude, strength=strength, parent=parent, config=config)
    return Plan("spread", scheme, fitting)
