"""Cut a checkpoint down to what a copy holds: its networks, and the small values beside them."""

from collections.abc import Iterator
from typing import Any

from tracing.formats.damage import Damage
from tracing.formats.second_sets import (
    MAYBE_WEIGHTS,
    SECOND_SET,
    TRAINING_STATE,
    allowance,
    find_repeat,
    has_same_shapes,
    is_matrix,
    is_quantised,
)
from tracing.formats.secret_scan import find_secret
from tracing.formats.torch.checkpoint_tree import (
    children,
    is_training_state,
    joined,
    tensor_holders,
    tensors_below,
    way_to_model,
)
from tracing.formats.torch.inert_pickle import Call, PickledOrderedDict
from tracing.formats.torch.plain_values import Constant, PlainValue
from tracing.formats.torch.tensors import (
    Checkpoint,
    StorageView,
    quantiser_of,
    tensor_call,
)
from tracing.models import is_float
from zkcred.arrays import LazyModel, Model

_DEEPEST_MODEL = 200  # well inside Python's limit on recursion
_OBJECT = "objects that only their own code can load"


class NoStateDict(Exception):
    """The model is a pickled object, which no copy could hold without the code of its class."""


class PrunedCheckpoint:
    """`root` holds the `tensors` of the model, which get marked, `constants` and plain values.

    Pruning a copy gives the same tensors again. One that an earlier version wrote may hold a flat
    second set, which stays if the checkpoint `is_a_copy`, or its digest would change.
    """

    def __init__(self, checkpoint: Checkpoint, *, is_a_copy: bool) -> None:
        self.root = checkpoint.root
        self.left_out: dict[str, str] = {}  # with the reason
        self.faults: list[str] = []  # why no true copy can be made
        self._checkpoint, self._is_a_copy = checkpoint, is_a_copy
        # A small pickle can hold one container a billion times over.
        self._steps = 64 * checkpoint.pickle_size
        self._prune(self.root, last=False)
        # With less around it the model may be found further in, as it will be in a copy.
        self._prune(self.root, last=True)

    def _prune(self, root: Any, *, last: bool) -> None:
        self.tensors: list[tuple[str, Call]] = []
        self.constants: list[Constant] = []
        self._makes_constants, self._holders = last, tensor_holders(root)
        way = way_to_model(root, self._holders)
        if not isinstance(way[-1], dict | list | tuple):
            raise NoStateDict
        self._model = list(self._views(way[-1]).values())
        self._spare_bytes = allowance(sum(view.spec.nbytes for view in self._model))
        self.root = self._keep_way(way, "")

    def _keep_way(self, way: list[Any], path: str) -> Any:
        """Keep the containers that lead to the model, and what may travel beside them."""
        node, *rest = way
        if not rest:
            return self._keep_model(node, path, "")
        kept = {}
        for key, child in children(node):
            if rest and child is rest[0] and isinstance(key, str | int):
                kept[key] = self._keep_way(rest, joined(path, key))
                rest = []  # a second reference to the model is left out
            elif id(child) not in self._holders or not isinstance(key, str | int):
                self._keep_if_plain(kept, key, child, path, needed=False)
            elif why := self._why_not_beside(key, child):
                self.left_out[joined(path, key)] = why
            else:
                kept[key] = self._keep_beside(child, joined(path, key))
        return self._same_container(node, kept)

    def _why_not_beside(self, key: str | int, child: Any) -> str | None:
        """Why an entry that holds tensors cannot travel beside the model, if it cannot."""
        if is_training_state(key, child):
            return TRAINING_STATE
        if not self._is_plain_tree(child):
            return _OBJECT
        specs = [view.spec for view in self._views(child).values()]
        shapes = [spec.shape for spec in specs]
        if has_same_shapes(shapes, [view.spec.shape for view in self._model]):
            return SECOND_SET
        if is_quantised(specs):
            return MAYBE_WEIGHTS
        if any(map(is_matrix, shapes)) or sum(spec.nbytes for spec in specs) <= self._spare_bytes:
            return None
        return MAYBE_WEIGHTS

    def _keep_beside(self, node: Any, path: str) -> Any:
        """Another network is part of the model, under its own key. Vectors are constants."""
        views = self._views(node).values()
        if any(is_matrix(view.spec.shape) for view in views):
            return self._keep_model(node, path, path)
        self._spare_bytes -= sum(view.spec.nbytes for view in views)
        return self._keep_constants(node, path)

    def _keep_constants(self, node: Any, path: str) -> Any:
        if tensor := tensor_call(node):
            if not self._makes_constants:
                return tensor
            array = self._checkpoint.load(self._checkpoint.checked_view(tensor))
            self.constants.append(Constant(f"c{len(self.constants)}", array))
            return self.constants[-1]
        kept = {}
        for key, child in children(node):
            if id(child) in self._holders and isinstance(key, str | int):
                kept[key] = self._keep_constants(child, joined(path, key))
            else:
                self._keep_if_plain(kept, key, child, path, needed=False)
        return self._same_container(node, kept)

    def _keep_model(
        self, node: Any, path: str, name: str, depth: int = 0, needed: bool = False
    ) -> Any:
        """`path` names `node` from the checkpoint's root, and `name` from the model's.

        All that is below an entry of a state dict is `needed`: loading fails without it.
        """
        self._step()
        if depth > _DEEPEST_MODEL:
            raise Damage("its containers nest without end")
        if tensor := tensor_call(node):
            self.tensors.append((name, tensor))
            return tensor
        if isinstance(node, Call):
            raise NoStateDict
        kept: dict[Any, Any] = {}
        is_state_dict = any(tensor_call(child) for _, child in children(node))
        # A flat set inside a state dict is needed to load it, so the release refuses that one.
        may_drop_flat = depth == 0 and not self._is_a_copy
        may_drop_flat &= not any(self._is_a_matrix(child) for _, child in children(node))
        for key, child in children(node):
            is_needed = needed or (is_state_dict and _is_entry_of_a_module(key))
            if id(child) not in self._holders or not isinstance(key, str | int):
                self._keep_if_plain(kept, key, child, path, is_needed)
            elif not is_needed and is_training_state(key, child):
                self.left_out[joined(path, key)] = TRAINING_STATE
            elif not is_needed and may_drop_flat and self._is_flat_second_set(child, node):
                self.left_out[joined(path, key)] = SECOND_SET
            else:
                names = joined(path, key), joined(name, key)
                kept[key] = self._keep_model(child, *names, depth + 1, is_needed)
        return self._same_container(node, kept)

    def _is_flat_second_set(self, child: Any, networks: Any) -> bool:
        """Whether it is vectors that hold the numbers of the networks beside it."""
        views = self._views(child)
        if any(is_matrix(view.spec.shape) for view in views.values()):
            return False
        if sum(view.spec.nbytes for view in views.values()) <= self._spare_bytes:
            return False
        matrices = {n: v for n, v in self._views(networks).items() if is_matrix(v.spec.shape)}
        return find_repeat(self._floats(views), self._floats(matrices)) is not None

    def _is_a_matrix(self, node: Any) -> bool:
        tensor = tensor_call(node)
        view = self._view(tensor) if tensor else None
        return view is not None and is_matrix(view.spec.shape)

    def _keep_if_plain(
        self, kept: dict[Any, Any], key: Any, child: Any, path: str, needed: bool
    ) -> None:
        value, name = PlainValue(key, child, self._step), joined(path, key)
        size = value.raw_bytes + 4 * value.floats
        if not value.can_be_copied:
            why = _OBJECT
        elif size > self._spare_bytes or (value.raw_bytes and not needed):
            why = MAYBE_WEIGHTS
        else:
            kept[key] = child
            self._spare_bytes -= size
            if what := find_secret(b"\n".join(value.texts)):
                self.faults.append(
                    f"{name!r} holds {what}, which every recipient would get; take it out"
                )
            return
        self.left_out[name] = why
        if needed:
            self.faults.append(
                f"the model does not load without {name!r}, and no copy can hold {why}; "
                "save it as tensors or plain values"
            )

    def _is_plain_tree(self, node: Any, depth: int = 0) -> bool:
        """Whether its tensors are dense, and lie in nothing but containers."""
        self._step()
        if tensor := tensor_call(node):
            return self._view(tensor) is not None
        if isinstance(node, Call) or depth > _DEEPEST_MODEL:
            return False
        branches = [child for _, child in children(node) if id(child) in self._holders]
        return all(self._is_plain_tree(child, depth + 1) for child in branches)

    def _views(self, node: Any) -> dict[str, StorageView]:
        return dict(self._readable(tensors_below([node], set())))

    def _readable(self, tensors: Iterator[tuple[str, Call]]) -> Iterator[tuple[str, StorageView]]:
        for name, tensor in tensors:
            self._step()
            if view := self._view(tensor):
                yield name, view

    def _view(self, tensor: Call) -> StorageView | None:
        try:
            return None if quantiser_of(tensor) else self._checkpoint.checked_view(tensor)
        except Damage:  # in the model itself, listing it gives the error
            return None

    def _floats(self, views: dict[str, StorageView]) -> Model:
        """Those that are stored in full: an expanded tensor may be of any size."""
        names = [n for n, v in views.items() if is_float(v.spec.dtype) and v.spec.size <= v.span]
        return LazyModel(names, lambda name: self._checkpoint.load(views[name]))

    def _same_container(self, node: Any, kept: dict[Any, Any]) -> Any:
        if not isinstance(node, dict):  # a sequence keeps its length, so that its indices hold
            return type(node)(kept.get(index) for index in range(len(node)))
        copy: Any = type(node)(kept)
        if isinstance(node, PickledOrderedDict) and node.state is not None:
            attributes: dict[Any, Any] = {}  # the modules' versions, which load_state_dict reads
            self._keep_if_plain(attributes, "attributes", node.state, "", needed=False)
            copy.state = attributes.get("attributes")
        return copy

    def _step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise Damage("its containers repeat one another without end")


def _is_entry_of_a_module(key: Any) -> bool:
    return isinstance(key, str) and ("." in key or key == "_extra_state")
