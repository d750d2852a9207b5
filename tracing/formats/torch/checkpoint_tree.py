"""Find the weights in a checkpoint, among optimiser state, averages and whatever else was saved."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tracing.formats.contents import encodable
from tracing.formats.damage import Damage
from tracing.formats.torch.inert_pickle import Call, PickledOrderedDict
from tracing.formats.torch.tensors import tensor_call

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state")
_USUAL_KEYS = (*_STATE_DICT_KEYS, "model", "module", "net", "params")
_TRAINING_STATE = re.compile(
    r"optimi[sz]er|scheduler|scaler|(?<![a-z])(opt|optim|ema|swa|rng|amp|callbacks|loops)(?![a-z])",
    re.IGNORECASE,
)
# A module's state_dict leaves these steps out of its names, and so does `_join`.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "")
_LONGEST_NAME = 1000
_DEEPEST = 16  # for the way to the model, and for a plain value
_DEEPEST_MODEL = 200  # well inside Python's limit on recursion
_CONTAINERS = (Call, dict, list, tuple)


def suspect_tensors(root: Any) -> Iterator[tuple[str, Call]]:
    """The model's tensors under their own names, then all others, in case it is a decoy."""
    seen: set[int] = set()
    model = _way_to_model(root, _tensor_holders(root))[-1]
    yield from _tensors_below(model, seen)
    if model is not root:
        yield from _tensors_below(root, seen)


@dataclass
class PrunedCheckpoint:
    """A checkpoint cut down to its model and its plain values. Other tensors would go unmarked.

    `steps` bounds the walk, since a small pickle can hold one container a billion times over.
    """

    root: Any
    steps: int
    tensors: list[tuple[str, Call]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._holders = _tensor_holders(self.root)
        way = _way_to_model(self.root, self._holders)
        if not isinstance(way[-1], dict | list | tuple):
            raise NoStateDict
        self.root = self._keep_way(way, "")

    def _keep_way(self, way: list[Any], path: str) -> Any:
        """Keep the containers that lead to the model, and the plain values beside them."""
        node, *rest = way
        if not rest:
            return self._keep_model(node, path, "")
        kept = {}
        for key, child in _children(node):
            if rest and child is rest[0] and isinstance(key, str | int):
                kept[key] = self._keep_way(rest, _join(path, key))
                rest = []  # a second reference to the model is left out
            else:
                self._keep_if_plain(kept, key, child, path)
        return self._same_container(node, kept)

    def _keep_model(self, node: Any, path: str, name: str, depth: int = 0) -> Any:
        """`path` names `node` from the checkpoint's root, and `name` from the model's."""
        self._step()
        if depth > _DEEPEST_MODEL:
            raise Damage("its containers nest without end")
        if tensor := tensor_call(node):
            self.tensors.append((name, tensor))
            return tensor
        if isinstance(node, Call):
            raise NoStateDict
        kept = {}
        for key, child in _children(node):
            is_weights = id(child) in self._holders and not _is_training_state(key, child)
            if is_weights and isinstance(key, str | int):
                kept[key] = self._keep_model(child, _join(path, key), _join(name, key), depth + 1)
            else:
                self._keep_if_plain(kept, key, child, path)
        return self._same_container(node, kept)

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

    def _same_container(self, node: Any, kept: dict[Any, Any]) -> Any:
        if not isinstance(node, dict):  # a sequence keeps its length, so that its indices hold
            return type(node)(kept.get(index) for index in range(len(node)))
        copy: Any = type(node)(kept)
        if isinstance(node, PickledOrderedDict) and self._is_plain(node.state):
            copy.state = node.state  # the versions of the modules, which load_state_dict reads
        return copy

    def _step(self) -> None:
        self.steps -= 1
        if self.steps < 0:
            raise Damage("its containers repeat one another without end")


class NoStateDict(Exception):
    """The model is a pickled object, which no copy could hold without the code of its class."""


def _way_to_model(root: Any, holders: set[int]) -> list[Any]:
    """The containers that lead from the root to the model, both included."""
    way = [root]
    while len(way) < _DEEPEST and isinstance(way[-1], dict | list | tuple):
        branches = {key: child for key, child in _children(way[-1]) if id(child) in holders}
        if any(map(_is_matrix, branches.values())) and branches.keys().isdisjoint(_STATE_DICT_KEYS):
            break  # it holds weights itself, so it is the model
        branches = {key: child for key, child in branches.items() if not tensor_call(child)}
        models = {key: node for key, node in branches.items() if not _is_training_state(key, node)}
        usual = [models[key] for key in _USUAL_KEYS if key in models]
        choices = usual[:1] or list((models or branches).values())
        if len(choices) != 1:
            break
        way += choices
    return way


def _is_matrix(node: Any) -> bool:
    tensor = tensor_call(node)
    shape = tensor.arguments[2] if tensor and len(tensor.arguments) > 2 else None
    return isinstance(shape, tuple) and len(shape) > 1


def _is_training_state(key: Any, child: Any) -> bool:
    """Whether a container is training state. A tensor called "ema.weight" is part of a model."""
    if isinstance(child, dict) and "param_groups" in child:
        return True
    return isinstance(key, str) and not tensor_call(child) and bool(_TRAINING_STATE.search(key))


def _tensor_holders(root: Any) -> set[int]:
    """The ids of every tensor, and of everything that holds one at any depth."""
    parents: dict[int, list[int]] = {id(root): []}
    nodes, holders = [root], []
    for node in nodes:  # both lists grow as they are walked
        if tensor_call(node):
            holders.append(id(node))
        elif isinstance(node, _CONTAINERS):
            for _, child in _children(node):
                if isinstance(child, _CONTAINERS):
                    if id(child) not in parents:
                        nodes.append(child)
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
            if tensor := tensor_call(node):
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
    step = encodable(str(key)) if isinstance(key, str | int) else "?"
    if step in _MODULE_PARTS:
        return name
    return (f"{name}.{step}" if name else step)[-_LONGEST_NAME:]
