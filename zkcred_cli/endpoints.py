"""The options with which `trace` asks an API, or reads a transcript of one."""

import functools
from collections.abc import Callable
from datetime import UTC, datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

import click

import ml_adapters
from tracing import Finding, Registry
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred_cli.options import PATH

# Traces the API or the transcript that the options name, at a budget.
Served: TypeAlias = Callable[[Registry, Fraction | None], Finding]

_COUNT = {"type": click.IntRange(min=1), "metavar": "N"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "--endpoint": {"metavar": "URL", "help": "The root of an OpenAI-compatible API to ask."},
    "--release": {"metavar": "V", "help": "The release that the API may serve."},
    "--transcript": {
        "type": PATH,
        "help": "The file of answers to start or go on with. Alone, it is traced as it is.",
    },
    "--served-model": {"metavar": "NAME", "help": "Needed if the API lists several models."},
    "--max-tokens": _COUNT | {"help": "The most tokens of answers.  [default: 20,000]"},
    "--colluders": _COUNT | {"help": "Stop at enough to name this many.  [default: as planned]"},
    "--prompts": {"type": PATH, "help": "A UTF-8 text file with one prompt of your own a line."},
    "--api": {
        "type": click.Choice(["completions", "chat", "embeddings"]),
        "help": "[default: the first that works]",
    },
    "--answers-as": {
        "type": click.Choice(["logprobs", "greedy", "sampled"]),
        "help": "[default: the first that works]",
    },
    "--top": _COUNT | {"help": "Log-probabilities for each token.  [default: 20, or else 5]"},
    "--system": {"metavar": "TEXT", "help": "A system prompt to send with each chat."},
    "--parallel": _COUNT | {"help": "Requests at a time.  [default: 8]"},
}


def endpoint_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add those options, and pass them on together as `served`, which is None without any."""

    @functools.wraps(command)
    def with_served(*args: Any, **options: Any) -> None:
        chosen = {flag: options.pop(_keyword(flag)) for flag in _OPTIONS}
        given = {flag: value for flag, value in chosen.items() if value is not None}
        command(*args, served=_served(given) if given else None, **options)

    for flag, settings in reversed(_OPTIONS.items()):
        click.option(flag, **settings)(with_served)
    return with_served


def _keyword(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _served(given: dict[str, Any]) -> Served:
    if "--endpoint" in given:
        if "--release" not in given:
            raise click.UsageError("--endpoint needs --release V.")
        return functools.partial(_ask, given)
    offline = {"--transcript", "--release"} if "--transcript" in given else set()
    if needless := given.keys() - offline:
        raise click.UsageError(f"{min(needless)} is for --endpoint.")
    return lambda registry, budget: ml_adapters.llm.trace_transcript(
        registry, given["--transcript"], release=given.get("--release"), budget=budget
    )


def _ask(given: dict[str, Any], registry: Registry, budget: Fraction | None) -> Finding:
    renamed = {"--endpoint": "url", "--answers-as": "answers"}
    options = {renamed.get(flag, _keyword(flag)): value for flag, value in given.items()}
    if "prompts" in options:
        options["prompts"] = _read_prompts(options["prompts"])
    stamp = datetime.now(UTC).strftime("%Y%m%d-%H%M%S")
    path = options.setdefault("transcript", Path(f"transcript-{stamp}.jsonl"))
    try:
        finding: Finding = ml_adapters.llm.trace_endpoint(registry, budget=budget, **options)
    except UnsupportedModel:  # more answers would not help
        raise
    except BaseException:
        if "--transcript" not in given and path.exists():
            click.echo(f"The answers so far are kept. To go on, add --transcript {path}", err=True)
        raise
    return finding


def _read_prompts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise MalformedInput(f"{path} is not UTF-8 text; save it as UTF-8") from error
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise MalformedInput(f"{path} holds no prompt")
    return prompts
