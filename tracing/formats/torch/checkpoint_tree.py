"""Find the weights in a checkpoint, among optimiser state, averages and whatever else was saved."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tracing.formats.torch.inert_pickle import Call, Ordered
from tracing.formats.torch.tensors import as_tensor

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "params")
_TRAINING_STATE = re.compile(
    r"optimi[sz]er|scheduler|scaler|(?<![a-z])(opt|optim|ema|swa|rng|amp|callbacks|loops)(?![a-z])",
    re.IGNORECASE,
)
# A module's state_dict leaves these steps out of its names, and so does `_join`.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "")
_LONGEST_NAME = 1000
_DEEPEST = 16
_CONTAINERS = (Call, dict, list, tuple)


def suspect_tensors(root: Any) -> Iterator[tuple[str, Call]]:
    """The model's tensors under their own names, then all others, lest the model be a decoy."""
    seen: set[int] = set()
    model = _trail(root, _holders(root))[-1]
    yield from _tensors_below(model, seen)
    if model is not root:
        yield from _tensors_below(root, seen)


@dataclass
class Pruned:
    """A checkpoint cut down to its model and its plain values. Other tensors would go unmarked.

    `steps` bounds the walk, since a small pickle can hold one container a billion times over.
    """

    root: Any
    steps: int
    tensors: list[tuple[str, Call]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._holders = _holders(self.root)
        trail = _trail(self.root, self._holders)
        if isinstance(trail[-1], Call):
            raise NoStateDict
        self.root = self._keep_trail(trail, "")

    def _keep_trail(self, trail: list[Any], path: str) -> Any:
        node, *rest = trail
        if not rest:
            return self._keep_model(node, path, "")
        kept = {}
        for key, child in _children(node):
            if rest and child is rest[0] and isinstance(key, str | int):
                kept[key], rest = self._keep_trail(rest, _join(path, key)), []
            else:
                self._keep_if_plain(kept, key, child, path)
        return self._like(node, kept)

    def _keep_model(self, node: Any, path: str, name: str) -> Any:
        self._step()
        if tensor := as_tensor(node):
            self.tensors.append((name, tensor))
            return tensor
        if isinstance(node, Call):
            raise NoStateDict
        kept = {}
        for key, child in _children(node):
            is_weights = id(child) in self._holders and not _is_state(key, child)
            if is_weights and isinstance(key, str | int):
                kept[key] = self._keep_model(child, _join(path, key), _join(name, key))
            else:
                self._keep_if_plain(kept, key, child, path)
        return self._like(node, kept)

    def _keep_if_plain(self, kept: dict[Any, Any], key: Any, child: Any, path: str) -> None:
        if self._is_plain((key, child)):
            kept[key] = child
        else:
            self.left_out.append(_join(path, key))

    def _is_plain(self, node: Any, depth: int = 0) -> bool:
        self._step()
        if isinstance(node, dict):
            node = (*node, *node.values(), getattr(node, "state", None))
        if isinstance(node, list | tuple):
            return depth < _DEEPEST and all(self._is_plain(child, depth + 1) for child in node)
        return node is None or isinstance(node, str | int | float)

    def _like(self, node: Any, kept: dict[Any, Any]) -> Any:
        if not isinstance(node, dict):  # a sequence keeps its length, so that its indices hold
            return type(node)(kept.get(index) for index in range(len(node)))
        copy = type(node)(kept)
        if isinstance(node, Ordered) and isinstance(copy, Ordered) and self._is_plain(node.state):
            copy.state = node.state  # the versions of the modules, which load_state_dict reads
        return copy

    def _step(self) -> None:
        self.steps -= 1
        if self.steps < 0:
            raise ValueError("its containers repeat one another without end")


class NoStateDict(Exception):
    """The model is a pickled object, which no copy could hold without the code of its class."""


def _trail(root: Any, holders: set[int]) -> list[Any]:
    """The containers that lead from the root to the model, both included."""
    trail = [root]
    while len(trail) < _DEEPEST and isinstance(node := trail[-1], dict | list | tuple):
        branches = {key: child for key, child in _children(node) if id(child) in holders}
        if any(map(_is_matrix, branches.values())) and not branches.keys() & set(_USUAL_KEYS[:3]):
            break
        branches = {key: child for key, child in branches.items() if not as_tensor(child)}
        models = {key: child for key, child in branches.items() if not _is_state(key, child)}
        usual = [models[key] for key in _USUAL_KEYS if key in models]
        choices = usual[:1] or list((models or branches).values())
        if len(choices) != 1:
            break
        trail += choices
    return trail


def _is_matrix(node: Any) -> bool:
    tensor = as_tensor(node)
    shape = tensor.arguments[2] if tensor and len(tensor.arguments) > 2 else None
    return isinstance(shape, tuple) and len(shape) > 1


def _is_state(key: Any, child: Any) -> bool:
    """Whether a container is training state. A tensor called "ema.weight" is part of a model."""
    if isinstance(child, dict) and "param_groups" in child:
        return True
    return isinstance(key, str) and not as_tensor(child) and bool(_TRAINING_STATE.search(key))


def _holders(root: Any) -> set[int]:
    """The ids of every tensor, and of everything that holds one at any depth."""
    parents: dict[int, list[int]] = {id(root): []}
    nodes, holders = [root], []
    for node in nodes:  # both lists grow as they are walked
        if as_tensor(node):
            holders.append(id(node))
        elif isinstance(node, _CONTAINERS):
            for _, child in _children(node):
                if isinstance(child, _CONTAINERS):
                    nodes += [] if id(child) in parents else [child]
                    parents.setdefault(id(child), []).append(id(node))
    for holder in holders:
        holders += parents.pop(holder, ())
    return set(holders)


def _tensors_below(root: Any, seen: set[int]) -> Iterator[tuple[str, Call]]:
    """Walk depth first, even inside objects, entering no container twice."""
    pending = [iter([("", root)])]
    names = [""]
    while pending:
        for key, node in pending[-1]:
            if tensor := as_tensor(node):
                yield _join(names[-1], key), tensor
            elif isinstance(node, _CONTAINERS) and id(node) not in seen:
                seen.add(id(node))
                pending.append(iter(_children(node)))
                names.append(_join(names[-1], key))
                break
        else:
            del pending[-1], names[-1]


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Call):
        return [("", node.state), ("", node.items), ("", node.arguments)]
    return node.items() if isinstance(node, dict) else enumerate(node)


def _join(name: str, key: Any) -> str:
    step = str(key) if isinstance(key, str | int) else "?"
    if step in _MODULE_PARTS:
        return name
    return (f"{name}.{step}" if name else step)[-_LONGEST_NAME:]
