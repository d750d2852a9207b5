"""`zkcred audit`: what a release would survive, tried on throwaway copies."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from click.core import ParameterSource

import ml_adapters
from tracing import progress
from tracing.formats import Limits
from zkcred.errors import MalformedInput
from zkcred.outputs import require_free, write_bytes
from zkcred_cli.options import (
    PATH,
    force_option,
    json_option,
    limit_options,
    open_parent,
    parent_option,
    strength_option,
)

if TYPE_CHECKING:
    from ml_adapters.llm.rehearsal import TokenForecast
    from tracing.audit import Audit

_RELEASE_TERMS = ("colluders", "capacity", "exclude", "strength")
_BAR = 16


@click.command()
@click.argument("source", metavar="MODEL | REG", type=PATH)
@click.argument("version", metavar="[V]", required=False)
@click.option("--colluders", default=8, help="The largest coalition to plan for.")
@click.option("--capacity", default=1000, help="Most recipients.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Tensors to leave unmarked.")
@parent_option
@strength_option
@click.option("--plot", "picture", metavar="FILE.svg", type=PATH, help="Write a plot.")
@click.option("--tokens", is_flag=True, help="Instead, estimate what tracing an API will take.")
@json_option
@force_option
@limit_options
def audit(
    source: Path,
    version: str | None,
    colluders: int,
    capacity: int,
    exclude: tuple[str, ...],
    parent: Path | None,
    strength: float,
    picture: Path | None,
    tokens: bool,
    as_json: bool,
    force: bool,
    limits: Limits,
) -> None:
    """Attack throwaway copies of MODEL, or of the release V, and see which are still traced.

    The registry is only read, and no budget is spent.
    """
    from tracing import Registry, open_model
    from tracing.audit import audit_release, plot
    from tracing.audit.rehearsal import trial_release

    if picture:
        if tokens:
            raise click.UsageError("--tokens has no plot.")
        if picture.suffix.lower() != ".svg":
            raise click.UsageError("The plot is an SVG picture, so its name must end in .svg.")
        require_free(picture, overwrite=force)
    with progress.shown(), open_parent(parent, limits) as public, ExitStack() as files:
        if version is None:
            with suppress(MalformedInput):
                Registry.open(source)
                raise click.UsageError(f"{source} is a registry; name the release to audit too.")
            base = files.enter_context(open_model(source, limits=limits))
            release = trial_release(base, colluders, capacity, exclude, public, strength)
            layout = base.layout if tokens else None
        else:
            _refuse_release_terms(version)
            registry = Registry.open(source)
            if picture:
                registry.require_outside(picture)
            release = stored = registry.get_release(version)
            layout = stored.layout
        if tokens:
            forecast = ml_adapters.llm.forecast_tokens(release, layout)
            click.echo(msgspec.json.encode(forecast) if as_json else _describe(forecast))
            return
        result = audit_release(release, parent=public)
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _show(result)
    if picture:
        write_bytes(picture, plot(result).encode(), overwrite=force)


def _refuse_release_terms(version: str) -> None:
    context = click.get_current_context()
    for option in _RELEASE_TERMS:
        if context.get_parameter_source(option) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{version} has fixed --{option}; to vary it, audit the MODEL.")


def _describe(forecast: "TokenForecast") -> str:
    counts = {
        "tokens with their top 5 log-probabilities": forecast.logprobs,
        "queries for one greedy token": forecast.greedy,
        "tokens of sampled text": forecast.sampled,
        "embeddings": forecast.embeddings,
    }
    lines = [f"  {count:>9,} {what}" for what, count in counts.items() if count]
    if not lines:
        return "The mark did not show in a short rehearsal; try a greater --strength."
    lines.insert(0, "To name the source of a copy that is served at 16 bits or more takes about:")
    lines.append("An average of c copies takes c times as many, and a quantised copy more.")
    if forecast.divergence is not None:
        lines.append(f"A copy's KL divergence from the base is {forecast.divergence:.1e} a token.")
    return "\n".join(lines)


def _show(result: "Audit") -> None:
    width = max(len(outcome.attack) for outcome in result.outcomes)
    highest = max(1, *(outcome.strongest for outcome in result.outcomes))
    click.echo(f"{'Leak':<{width}}     Named  Weakest  Strongest  Threshold")
    for each in result.outcomes:
        named = f"{each.named} of {each.colluders}"
        line = (
            f"{each.attack:<{width}}{named:>10}{each.weakest:>9}{each.strongest:>11}"
            f"{each.threshold or '-':>11}  {'#' * round(_BAR * each.strongest / highest)}"
        )
        click.secho(line.rstrip(), fg=None if each.named else "red")
    innocents = sum(outcome.innocents_named for outcome in result.outcomes)
    click.echo(
        f"\nScores are in an innocent's standard deviations. Each leak was tried once, against\n"
        f"{result.rows_scored:,} rows at a budget of {result.budget}. "
        f"Innocents named: {innocents}.\n"
    )
    if result.strengths:
        leak = result.strengths[0].outcome.attack
        click.echo(f"Strength  Change in the weights  Named, and weakest score, for: {leak}")
        for trial in result.strengths:
            outcome = trial.outcome
            named = f"{outcome.named} of {outcome.colluders}, {outcome.weakest}"
            click.echo(f"{trial.factor:>7}x{trial.change:>23.2%}  {named}")
        click.echo("The loss in accuracy grows with the square of the change.\n")
    click.echo(click.wrap_text(result.summary()))
