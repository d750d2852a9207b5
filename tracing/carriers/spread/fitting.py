"""Fit the spread carrier to a base: a model of its own, a fine-tune of a parent, or an adapter."""

from collections.abc import Iterable
from dataclasses import replace

from tracing.carriers.interface import Fitted
from tracing.carriers.spread.adapter import (
    adapted_modules,
    adapter_settings,
    find_targets,
    merged_energy,
)
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.directions import frozen_tensors
from tracing.carriers.spread.duplicates import find_transposes, require_no_repeat
from tracing.carriers.spread.sites import AdapterSettings, Site, store_sites
from tracing.carriers.spread.survey import excluded_names, survey, survey_factors
from tracing.formats.lora import AdapterConfig
from tracing.models import DescribedModel, describe
from tracing.updates import factor_pairs, is_adapter
from zkcred.arrays import Model
from zkcred.errors import MalformedInput, UnsupportedModel

STRONGEST = 10


def fit(
    base: Model,
    key: bytes,
    length: int,
    *,
    exclude: Iterable[str] = (),
    strength: float = 1,
    parent: Model | None = None,
    config: AdapterConfig | None = None,
) -> Fitted:
    """Choose the tensors and amplitudes for a code of `length` positions, or refuse the base.

    `exclude` holds glob patterns of the names of tensors to leave alone. `strength` scales the
    whole mark, trading accuracy against robustness. `config` is an adapter's.
    """
    if not 0 < strength <= STRONGEST:
        raise MalformedInput(f"strength is above 0 and at most {STRONGEST}, not {strength}")
    adapter = adapter_settings(base, config) if is_adapter(describe(base)) else None
    transposes = find_transposes(base) if adapter is None else {}
    if adapter is not None:
        sites = _adapter_sites(base, length, exclude, parent, adapter)
    else:
        sites = _model_sites(base, length, exclude, parent, transposes)
    marked = {name for site in sites for name in site.names}
    transposes = {name: source for name, source in transposes.items() if source in marked}
    require_no_repeat(base, marked | transposes.keys())
    scaled = [replace(site, rows=site.rows * float(strength)) for site in sites]
    return store_sites(scaled, SpreadCarrier.version, adapter, transposes)


def _model_sites(
    base: Model,
    length: int,
    exclude: Iterable[str],
    parent: Model | None,
    transposes: dict[str, str],
) -> list[Site]:
    """A transpose is left to its source, so whatever leaves one unmarked leaves the other."""
    excluded = {transposes.get(name, name) for name in excluded_names(base, exclude)}
    frozen = set() if parent is None else _frozen(base, parent)
    specs = {name: spec for name, spec in describe(base).items() if name not in transposes}
    return survey(
        DescribedModel(specs, base.__getitem__),
        length,
        sorted(excluded),
        {transposes.get(name, name) for name in frozen},
    )


def _frozen(base: Model, parent: Model) -> set[str]:
    if factor_pairs(describe(base)):
        raise UnsupportedModel(
            "this model holds a LoRA adapter beside the weights that it changes; release the "
            "adapter alone (in PEFT, save_pretrained), or merge it first (merge_and_unload)"
        )
    frozen = frozen_tensors(base, parent)
    if frozen is None:
        raise UnsupportedModel(
            "no tensor of the parent resembles this model's; "
            "give the model that it was fine-tuned from, or no --parent"
        )
    return frozen


def _adapter_sites(
    base: Model, length: int, exclude: Iterable[str], parent: Model | None, adapter: AdapterSettings
) -> list[Site]:
    modules, energy = adapted_modules(base, adapter), None
    if not modules:
        raise UnsupportedModel("this adapter changes nothing, as before training; train it first")
    if parent is not None:
        targets = find_targets(modules, adapter, parent)
        found = {target.module.pair for target in targets.values()}
        others = [each for each in modules if each.pair not in found]
        if twice := find_targets(others, adapter, parent):
            raise UnsupportedModel(
                f"this model holds several adapters for {min(twice)!r}, and only one could be "
                "traced once merged; save and release each adapter on its own"
            )
        if 2 * len(targets) < len(modules):
            missing = others[0].pair.module
            raise UnsupportedModel(
                f"the parent has no tensor with the name and shape of {missing.rstrip('.')!r}; "
                "give the model that this adapter was trained on, under its original names"
            )
        energy = merged_energy(parent, targets)
    factors = {name for module in modules for name in (module.pair.up, module.pair.down)}
    return survey_factors(base, length, exclude, factors, energy)
