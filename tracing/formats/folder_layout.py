"""Describe a copy of a folder, or refuse a base of which no true copy can be made."""

from pathlib import Path

from tracing.formats.contents import Contents, encodable
from tracing.formats.folder_files import WeightSet
from tracing.formats.folder_plan import FolderPlan
from tracing.formats.layout import FOLDER, Layout, Shard
from tracing.formats.model_file import stored_specs
from tracing.formats.open_files import OpenFiles
from tracing.formats.variants import is_rounding
from zkcred.errors import UnsupportedModel


def folder_layout(contents: Contents, plan: FolderPlan, files: OpenFiles) -> Layout:
    def relative(path: Path) -> str:
        return encodable(path.relative_to(contents.path).as_posix())

    def shards_of(prefix: str, weights: WeightSet) -> dict[str, Shard]:
        return {relative(path): Shard(prefix, files.file(path).layout) for path in weights.files}

    shards: dict[str, Shard] = {}
    variants: dict[str, Shard] = {}
    for prefix, weights in plan.models.items():
        shards |= shards_of(prefix, weights)
        for variant in plan.variants.get(prefix, ()):
            _require_rounding(contents, files, prefix, variant)
            variants |= shards_of(prefix, variant)
    side_files = {relative(path): path.read_bytes() for path in plan.side_files()}
    reasons = {
        relative(path) + ("/" if path.is_dir() else ""): why
        for path, why in sorted(plan.left_out.items())
    }
    for name, shard in (shards | variants).items():
        for part in shard.layout.left_out:
            reasons[f"{name}: {part}"] = shard.layout.reason_for(part)
    return Layout(
        format=FOLDER,
        suffix="",
        tensors=stored_specs(contents.specs),
        shards=shards,
        variants=variants,
        side_files=side_files,
        left_out=tuple(reasons),
        reasons=reasons,
    )


def _require_rounding(
    contents: Contents, files: OpenFiles, prefix: str, variant: WeightSet
) -> None:
    for path in variant.files:
        for name in files.file(path).specs:
            known = prefix + name in contents.specs
            if not known or not is_rounding(files.fetch(path, name), contents.fetch(prefix + name)):
                raise UnsupportedModel(
                    f"the variant {path} is not the model's own weights at another precision "
                    f"({name!r} differs), so a copy cannot hold both; move it away, and release it "
                    "on its own if you need it"
                )
