"""Find the weights in a checkpoint, among optimiser state, averages and whatever else was saved."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tracing.formats.contents import encodable
from tracing.formats.torch.inert_pickle import Call
from tracing.formats.torch.tensors import tensor_call

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state")
_USUAL_KEYS = (*_STATE_DICT_KEYS, "model", "module", "net", "params")
_TRAINING_STATE = re.compile(
    r"optimi[sz]er|scheduler|scaler|(?<![a-z])(opt|optim|ema|swa|rng|amp|callbacks|loops)(?![a-z])",
    re.IGNORECASE,
)
# A module's state_dict leaves these steps out of its names, and so does `joined`.
_MODULE_PARTS = ("_parameters", "_buffers", "_modules", "")
_LONGEST_NAME = 1000
_DEEPEST = 16  # for the way to the model
_CONTAINERS = (Call, dict, list, tuple)


def suspect_tensors(root: Any) -> Iterator[tuple[str, Call]]:
    """The model's tensors under their own names, then all others, in case it is a decoy."""
    seen: set[int] = set()
    model = way_to_model(root, tensor_holders(root))[-1]
    yield from tensors_below(model, seen)
    if model is not root:
        yield from tensors_below(root, seen)


def way_to_model(root: Any, holders: set[int]) -> list[Any]:
    """The containers that lead from the root to the model, both included."""
    way = [root]
    while len(way) < _DEEPEST and isinstance(way[-1], dict | list | tuple):
        branches = {key: child for key, child in children(way[-1]) if id(child) in holders}
        if any(map(_is_matrix, branches.values())) and branches.keys().isdisjoint(_STATE_DICT_KEYS):
            break  # it holds weights itself, so it is the model
        branches = {key: child for key, child in branches.items() if not tensor_call(child)}
        models = {key: node for key, node in branches.items() if not is_training_state(key, node)}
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


def is_training_state(key: Any, child: Any) -> bool:
    """Whether a container is training state. A tensor called "ema.weight" is part of a model."""
    if isinstance(child, dict) and "param_groups" in child:
        return True
    return isinstance(key, str) and not tensor_call(child) and bool(_TRAINING_STATE.search(key))


def tensor_holders(root: Any) -> set[int]:
    """The ids of every tensor, and of everything that holds one at any depth."""
    parents: dict[int, list[int]] = {id(root): []}
    nodes, holders = [root], []
    for node in nodes:  # both lists grow as they are walked
        if tensor_call(node):
            holders.append(id(node))
        elif isinstance(node, _CONTAINERS):
            for _, child in children(node):
                if isinstance(child, _CONTAINERS):
                    if id(child) not in parents:
                        nodes.append(child)
                    parents.setdefault(id(child), []).append(id(node))
    for holder in holders:
        holders += parents.pop(holder, ())
    return set(holders)


def tensors_below(root: Any, seen: set[int]) -> Iterator[tuple[str, Call]]:
    """Walk depth first, even inside objects, entering no container twice."""
    pending = [iter([("", root)])]
    names = [""]
    while pending:
        for key, node in pending[-1]:
            if tensor := tensor_call(node):
                yield joined(names[-1], key), tensor
            elif isinstance(node, _CONTAINERS) and id(node) not in seen:
                seen.add(id(node))
                pending.append(iter(children(node)))
                names.append(joined(names[-1], key))
                break
        else:
            del pending[-1], names[-1]


def children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Call):
        return [("", node.state), ("", node.items), ("", node.arguments)]
    return node.items() if isinstance(node, dict) else enumerate(node)


def joined(name: str, key: Any) -> str:
    step = encodable(str(key)) if isinstance(key, str | int) else "?"
    if step in _MODULE_PARTS:
        return name
    return (f"{name}.{step}" if name else step)[-_LONGEST_NAME:]
