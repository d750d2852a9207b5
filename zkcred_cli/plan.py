"""`zkcred plan`: the length of a code, and what is proved and simulated about it."""

from typing import TYPE_CHECKING

import click
import msgspec

from tracing import progress
from tracing.budget import DEFAULT_BUDGET
from tracing.planner import DEFAULT_NOISE
from zkcred_cli.options import json_option

if TYPE_CHECKING:
    from tracing.forecast import Forecast


@click.command()
@click.option("--recipients", "--capacity", default=1000, help="The most copies to be issued.")
@click.option("--colluders", default=8, help="The most recipients who pool their copies.")
@click.option("--noise", default=DEFAULT_NOISE, help="The share of code bits read wrongly.")
@click.option("--budget", default=DEFAULT_BUDGET, help="One trace's chance of naming an innocent.")
@click.option("--trials", type=int, help="Trials of each attack.  [default: a few seconds' worth]")
@json_option
def plan(
    recipients: int, colluders: int, noise: float, budget: str, trials: int | None, as_json: bool
) -> None:
    """Work out how long a code must be, and how well it will trace."""
    from tracing.forecast import forecast

    with progress.shown():
        result = forecast(recipients, colluders, budget, noise, trials)
    click.echo(msgspec.json.encode(result) if as_json else _describe(result))


def _describe(result: "Forecast") -> str:
    from tracing.forecast import TARGET_MISS

    proved = result.proved
    miss, enough = proved.symmetric_score_miss, proved.symmetric_score_length
    here = f"at most {miss}" if miss else "not bounded"
    reach = f"from {enough:,} positions" if enough else "at no length that a code can have"
    outcomes = "\n".join(
        f"  {run.attack:<14}{run.trials:>7,}{run.named_someone:>15,}{run.named_everyone:>16,}"
        for run in result.simulated
    )
    return f"""\
Length: {result.length:,} positions
  Recipients {result.recipients:,}, colluders {result.colluders}, noise {result.noise:g}, \
budget {result.budget}.
  The length is a fit to simulations. ZK-Trace's estimate for its own code is \
{result.paper_estimate:,}.

Proved
  Whatever the attack, a trace names an innocent with a chance of at most \
{proved.false_accusation}.
  The chance that ZK-Trace's symmetric score, on these biases and at its a-priori threshold,
  misses every colluder is {here} at this length, and at most {TARGET_MISS:g} {reach}.
  A release uses other decoders, whose chance of missing is only simulated.

Simulated, not proved: a release's decoders, on fresh keys
  Attack         Trials  Named someone  Named everyone
{outcomes}"""
