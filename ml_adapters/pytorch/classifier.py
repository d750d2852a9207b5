"""A module seen as a classifier: features, then a linear output layer (its head), then logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ml_adapters.pytorch.training import Workbench
from zkcred.arrays import Array, as_array
from zkcred.errors import MalformedInput, UnsupportedModel

_SAMPLE = 4


class Outputs(NamedTuple):
    """What a classifier gives, with a row for each input."""

    features: Array
    logits: Array


@dataclass(frozen=True)
class Classifier:
    """`head` names the linear layer whose outputs the module returns, perhaps after a softmax."""

    module: nn.Module
    head: str | None
    probabilities: bool = False  # whether a module without such a head returns those

    @classmethod
    def of(cls, bench: Workbench, inputs: Any) -> "Classifier":
        """Find the head by running the bench's module on a few `inputs`."""
        calls: list[tuple[str, Tensor]] = []
        hooks = [
            layer.register_forward_hook(lambda _, __, out, name=name: calls.append((name, out)))
            for name, layer in bench.module.named_modules()
            if isinstance(layer, nn.Linear)
        ]
        sample = bench.tensor(inputs[:_SAMPLE])
        try:
            with torch.no_grad():
                output = bench.module(sample)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise MalformedInput(
                f"the module fails on a batch of shape {tuple(sample.shape)} ({cause}); "
                "pass inputs as it takes them, with the batch first"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        scores = _scores(output, len(sample))
        names = [name for name, _ in calls]
        for name, logits in reversed(calls):
            if names.count(name) == 1 and logits.shape == scores.shape:
                forms = (logits, logits.softmax(1), logits.log_softmax(1), logits.sigmoid())
                if any(torch.allclose(form, scores, atol=1e-5) for form in forms):
                    return cls(bench.module, name)
        totals = scores.sum(1) if scores.shape[1] > 1 else scores.clamp(min=1)
        probabilities = bool((scores >= 0).all() and (totals - 1).abs().max() < 1e-3)
        return cls(bench.module, None, probabilities)

    @property
    def layer(self) -> nn.Linear:
        if self.head is None:
            raise UnsupportedModel("the module's outputs do not come from a final torch.nn.Linear")
        return cast(nn.Linear, self.module.get_submodule(self.head))

    def tensor_name(self, part: str) -> str:
        """The name in the state dict of the head's "weight" or "bias"."""
        return f"{self.head}.{part}" if self.head else part

    def both(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits, in float32. Without a head, the logits are the features."""
        seen: list[Tensor] = []
        if self.head is None:
            features = _scores(self.module(inputs), len(inputs)).float()
            if not self.probabilities:
                return features, _two_or_more(features)
            if features.shape[1] == 1:
                return features, _two_or_more(features.logit(1e-7))
            return features, features.clamp(min=1e-30).log()
        with self.layer.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])):
            self.module(inputs)
        return seen[0].float(), _two_or_more(seen[1].float())

    def logits(self, inputs: Tensor) -> Tensor:
        return self.both(inputs)[1]

    def outputs(self, bench: Workbench, inputs: Array) -> list[Array]:
        """As a carrier's `ask` takes them: the logits, and the features last."""
        features, logits = self.observe(bench, inputs)
        return [logits, features]

    def observe(self, bench: Workbench, inputs: Any) -> Outputs:
        """The features and the logits of any number of inputs, as arrays."""
        features: list[Tensor] = []

        def keep_features(batch: Tensor) -> Tensor:
            found, logits = self.both(batch)
            features.append(found.cpu())
            return logits

        logits = bench.run(inputs, keep_features)
        return Outputs(as_array(torch.cat(features)), as_array(logits))


def norm_layers(module: nn.Module) -> dict[str, Any]:
    """The BatchNorm layers that have scales, by the name of those in the state dict."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    return {
        f"{name}.weight": layer
        for name, layer in module.named_modules()
        if isinstance(layer, kinds) and layer.affine
    }


def _two_or_more(logits: Tensor) -> Tensor:
    """A single output is the log-odds of the second of two classes."""
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


def _scores(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor) or output.ndim > 2 or output.shape[:1] != (count,):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else "something else"
        raise UnsupportedModel(
            f"a classifier returns one row of scores for each input, and this module returns "
            f"{found}; for other models, use registry.release(module.state_dict(), ...)"
        )
    return output.reshape(count, -1)
