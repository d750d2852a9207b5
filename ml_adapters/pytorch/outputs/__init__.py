"""Trace the default mark from what any differentiable module's copy gives for any inputs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import tracing
from ml_adapters.pytorch.outputs.arrays import ArrayBatches, Forward, stored_arrays
from ml_adapters.pytorch.outputs.network import network_like
from ml_adapters.pytorch.outputs.reader import OutputReader
from ml_adapters.pytorch.outputs.refinement import affordable_steps, refine, require_allowed
from ml_adapters.pytorch.outputs.residuals import class_logits
from ml_adapters.pytorch.training import Device
from tracing.budget import BudgetLike
from tracing.carriers.function.carrier import blend
from tracing.carriers.function.fitting import boundary
from tracing.carriers.interface import Carrier, Coverage, Readout
from tracing.formats import DEFAULT_LIMITS, Limits
from tracing.models import is_float
from tracing.records.suspects import Transcript
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_LIKELY_CAUSE = (
    "check the module, the inputs' preprocessing and order, and the order of the classes"
)


def trace_outputs(
    registry: tracing.Registry,
    module: nn.Module,
    inputs: Any,
    outputs: Any,
    *,
    release: str,
    forward: Forward | None = None,
    budget: BudgetLike | None = None,
    device: Device = None,
) -> tracing.Finding:
    """Trace a suspect that gave `outputs` for `inputs`. `module` gives only the architecture.

    `inputs` is an array, or a dict of arrays for the module's keywords. `outputs` are logits,
    probabilities or embeddings in the shape of the module's own, with NaN for what the suspect
    left out. Without the last axis they are top labels, with -1 or NaN for a gap.
    """
    read = partial(_read, module, forward, device)
    transcript = Transcript(release, stored_arrays(inputs, outputs), read, _LIKELY_CAUSE)
    return registry.trace(answers=transcript, budget=budget)


def judge_outputs(
    path: PathLike,
    module: nn.Module,
    *,
    head: str,
    forward: Forward | None = None,
    device: Device = None,
    limits: Limits = DEFAULT_LIMITS,
) -> tracing.Judgement:
    """`tracing.judge` for a case of `trace_outputs`, whose evidence holds inputs and outputs."""
    rerun = partial(_read, module, forward, device)
    return tracing.judge(path, head=head, rerun=rerun, limits=limits)


def tied_inputs(
    registry: tracing.Registry,
    module: nn.Module,
    inputs: Any,
    *,
    release: str,
    count: int,
    labels: Any = None,
    forward: Forward | None = None,
    device: Device = None,
) -> Array:
    """Up to `count` blends of two `inputs` on which the base ties, so that a label shows the mark.

    Given the suspect's `labels` for `inputs`, they are ties of the reference that fits those best.
    """
    examples = as_array(inputs, "`inputs`")
    if not is_float(examples.dtype) or count < 1:
        raise MalformedInput(
            "ties are blends, so they need `inputs` of floats and a positive `count`"
        )
    with network_like(module, registry.get_release(release).carrier("spread"), device) as network:

        def batches(some: Array, given: Any = None) -> ArrayBatches:
            answers = np.full(len(some), -1) if given is None else given
            return ArrayBatches(stored_arrays(some, answers), forward, network, module)

        @torch.no_grad()
        def logits_of(some: Array) -> Array:
            rows = torch.cat([batch.run(network.module) for batch in batches(some).every()])
            return as_array(class_logits(rows))

        if labels is not None:
            # Making a reader turns the network into the reference that fits.
            OutputReader(network, batches(examples, labels).first())
        examples = examples.astype(np.float32)
        return blend(examples, *boundary(logits_of, examples, logits_of(examples), count))


def _read(
    module: nn.Module,
    forward: Forward | None,
    device: Device,
    carrier: Carrier,
    stored: Model,
    earlier: Coverage | None,
) -> Readout:
    with network_like(module, carrier, device) as network:
        batches = ArrayBatches(stored, forward, network, module)
        if earlier:
            require_allowed(earlier.steps, batches.numbers)
        first = batches.first()
        reader = OutputReader(network, first, earlier.notes if earlier else None)
        for batch in batches.every():
            reader.add(batch)
        plain = reader.readout("outputs", batches.rows)
        sample = partial(first[0].run, network.module)
        # The count of operations differs between devices, so a judge takes the finding's steps.
        steps = earlier.steps if earlier else affordable_steps(sample, batches.rows)
        if not steps:
            return plain
        refine(network, reader.comparison, list(batches.every()), steps)
        refined = reader.readout("outputs", batches.rows, steps=steps)
        # Solving can also magnify noise. The second reader then prefers the plain parts.
        return replace(refined, parts=refined.parts + plain.parts)
