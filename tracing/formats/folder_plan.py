"""What a copy of a folder holds: all that its loaders read, with every set of weights marked."""

import re
from pathlib import Path

from tracing.formats import folder_files, side_files
from tracing.formats.folder_files import WeightSet
from tracing.formats.limits import Limits
from tracing.formats.open_files import OpenFiles
from tracing.formats.second_sets import (
    MAYBE_WEIGHTS,
    SECOND_SET,
    TRAINING_STATE,
    allowance,
    has_same_shapes,
    is_matrix,
    is_quantised,
)
from tracing.formats.secret_scan import require_no_secret
from tracing.formats.side_files import UNUSED
from tracing.models import TensorSpec, is_float
from zkcred.errors import MalformedInput, ZkcredError

_DEEPEST = 8
_WIDE = 32  # a matrix with two axes so long is a layer, and is marked however small its file is
_MOMENT = re.compile(r"(exp_avg(_sq)?|momentum_buffer|square_avg)$")


class FolderPlan:
    """Sorts a base's files. Sorting those of its copy gives the same model again."""

    def __init__(self, root: Path, files: OpenFiles, limits: Limits) -> None:
        self.models: dict[str, WeightSet] = {}  # by the prefix of their tensors' names
        self.variants: dict[str, list[WeightSet]] = {}  # by the same
        self.left_out: dict[Path, str] = {}  # with the reason
        self._root, self._files, self._limits = root, files, limits
        self._others: list[Path] = []
        self._named: set[str] = set()
        self._followed: set[Path] = set()
        self._small_tensor_files: list[Path] = []
        self._enter(root, [])
        specs = (spec for each in self.models.values() for spec in self._specs(each))
        self._spare_bytes = allowance(sum(spec.nbytes for spec in specs))
        self._sort_tensor_files()

    def side_files(self) -> list[Path]:
        """The files that travel as they are. The rest join `left_out`."""
        sets = [*self.models.values(), *(each for some in self.variants.values() for each in some)]
        kept = [each.index_file for each in sets if each.index_file]
        for path in self._small_tensor_files:
            # Describing it scans the values that can be read, and this scans any others.
            if self._files.file(path).layout.left_out:
                require_no_secret(path.read_bytes(), path)
            kept.append(path)
        spare = self._spare_bytes
        # Needed files come first, so that others cannot use up the spare bytes.
        for path in sorted(self._others, key=lambda path: not self._is_needed(path)):
            named = path.name in self._named
            if self._links_elsewhere(path, self._is_needed(path)):
                self.left_out[path] = "links that lead out of the folder"
            elif why := self._why_left_out(path, named, spare):
                self.left_out[path] = why
            else:
                kept.append(path)
                spare -= side_files.bytes_of_numbers(path, named)
        return kept

    def _why_left_out(self, path: Path, named: bool, spare: int) -> str | None:
        if not side_files.is_opaque(path):
            if self._is_needed(path):
                self._limits.check_header(path, path.stat().st_size)
            return side_files.why_text_stays(path, named, spare)
        # A part of the model that has no other weights needs these, as a pipeline's ONNX part does.
        folder = path.parent
        bare = folder != self._root and self._prefix(folder) not in self.models
        named = named or (bare and folder.name in self._named)
        return side_files.why_binary_stays(path, named, spare)

    def _enter(self, folder: Path, above: list[WeightSet]) -> None:
        """Take in a folder, below those whose models are `above`."""
        sets = folder_files.weight_sets(folder, self._limits, alone=folder == self._root)
        taken = {path for each in self.models.values() for path in each.paths}
        sets = [each for each in sets if taken.isdisjoint(each.paths)]
        if sets:
            model = sets[0] if not sets[0].variant else max(sets, key=self._precision)
            self.models[self._prefix(folder)] = model
            self.variants[self._prefix(folder)] = [each for each in sets if each != model]
            above = [*above, model]
        taken.update(path for each in sets for path in each.paths)

        subfolders = []
        for path in sorted(set(folder.iterdir()) - taken):
            if path.name.startswith("."):
                self.left_out[path] = "hidden files"
            elif not self._can_be_copied(path):
                self.left_out[path] = UNUSED
            elif path.is_dir():
                subfolders.append(path)
            elif folder_files.is_of_a_set(path):
                self.left_out[path] = SECOND_SET
            else:
                self._others.append(path)
        self._follow_names()
        for subfolder in subfolders:
            if why := self._why_not_entered(subfolder, above):
                self.left_out[subfolder] = why
            else:
                self._enter(subfolder, above)

    def _follow_names(self) -> None:
        """Add what the needed settings name and the needed code imports or opens, and so on."""
        while needed := [path for path in self._others if self._is_to_follow(path)]:
            for path in needed:
                self._followed.add(path)
                self._named |= side_files.names_in(path)

    def _is_to_follow(self, path: Path) -> bool:
        names_files = side_files.is_code(path) or path.suffix == ".json"
        return names_files and self._is_needed(path) and path not in self._followed

    def _is_needed(self, path: Path) -> bool:
        return path.name in self._named or side_files.is_found_by_name(path)

    def _why_not_entered(self, folder: Path, above: list[WeightSet]) -> str | None:
        if len(folder.relative_to(self._root).parts) > _DEEPEST:
            return UNUSED
        if folder.name in self._named:
            return None
        if folder.is_symlink():
            return UNUSED
        entries = sorted(folder.iterdir())
        if any(map(folder_files.is_training_state, entries)):
            return TRAINING_STATE
        is_package = f"{folder.name}/" in self._named and any(map(side_files.is_code, entries))
        is_entry_point = (folder / "generate.py").is_file()  # as transformers looks for it
        if is_package or is_entry_point or any(map(side_files.is_template, entries)):
            return None
        try:
            sets = folder_files.weight_sets(folder, self._limits, alone=True)
            specs = self._specs(sets[0]) if sets else []
        except ZkcredError:
            return MAYBE_WEIGHTS
        shapes = [spec.shape for spec in specs]
        if not any(map(is_matrix, shapes)):
            return UNUSED
        # PEFT saves each further adapter in a folder, and adapters of one rank look alike.
        if (folder / "adapter_config.json").is_file():
            return None
        if self._repeats(shapes, above):
            return SECOND_SET
        return MAYBE_WEIGHTS if is_quantised(specs) else None

    def _sort_tensor_files(self) -> None:
        """Mark the other files that hold layers. A small table, such as of speakers, is copied."""
        usual = dict(self.models)
        for path in list(self._others):
            specs = self._tensors_in(path)
            if not specs:
                continue
            self._others.remove(path)
            named, prefix = path.name in self._named, self._prefix(path.parent)
            beside = [usual[prefix]] if prefix in usual else list(usual.values())
            shapes = [spec.shape for spec in specs.values() if is_float(spec.dtype)]
            small = path.stat().st_size <= self._spare_bytes
            if self._links_elsewhere(path, needed=False) and not named:
                self.left_out[path] = "links that lead out of the folder"
            elif not named and self._is_training_state(path, specs):
                self.left_out[path] = TRAINING_STATE
            elif not named and self._repeats(shapes, beside):
                self.left_out[path] = SECOND_SET
            elif not small and is_quantised(specs.values()):
                self._others.append(path)  # which leaves it out, or refuses the base
            elif any(map(_is_layer, shapes)) or (not small and any(map(is_matrix, shapes))):
                self.models[self._prefix(path)] = WeightSet((path,))
            elif small:
                self._small_tensor_files.append(path)
                self._spare_bytes -= path.stat().st_size
            else:
                self._others.append(path)

    def _tensors_in(self, path: Path) -> dict[str, TensorSpec]:
        """Empty, unless it is in a format that copies are written in."""
        if not side_files.is_opaque(path):
            return {}
        try:
            return dict(self._files.file(path).specs)
        except ZkcredError:
            return {}

    def _is_training_state(self, path: Path, specs: dict[str, TensorSpec]) -> bool:
        return folder_files.is_training_state(path) or any(map(_MOMENT.search, specs))

    def _repeats(self, shapes: list[tuple[int, ...]], models: list[WeightSet]) -> bool:
        return any(
            has_same_shapes(shapes, [spec.shape for spec in self._specs(model)]) for model in models
        )

    def _specs(self, weights: WeightSet) -> list[TensorSpec]:
        return [spec for path in weights.files for spec in self._files.file(path).specs.values()]

    def _precision(self, weights: WeightSet) -> tuple[int, int]:
        """Orders variants. Of the two types of 16 bits, float16 has more digits."""
        specs = self._specs(weights)
        digits = sum(spec.size for spec in specs if spec.dtype.name == "float16")
        return sum(spec.nbytes for spec in specs), digits

    def _prefix(self, path: Path) -> str:
        return "" if path == self._root else path.relative_to(self._root).as_posix() + "/"

    def _can_be_copied(self, path: Path) -> bool:
        relative = path.relative_to(self._root).as_posix()
        is_ordinary = path.is_file() or path.is_dir()
        return is_ordinary and relative.isprintable() and folder_files.is_plain(relative)

    def _links_elsewhere(self, path: Path, needed: bool) -> bool:
        """Whether it links out of the folder, to a file of another name, which could be private."""
        if folder_files.is_confined(self._root, path) or path.resolve().name == path.name:
            return False
        if needed:
            raise MalformedInput(
                f"{path} links to {path.resolve()}, which could be private; "
                "put the file itself there, or remove the link"
            )
        return True


def _is_layer(shape: tuple[int, ...]) -> bool:
    return sum(size >= _WIDE for size in shape) > 1
