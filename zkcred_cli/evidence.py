"""evidence and judge."""

from pathlib import Path

import click
import msgspec

import tracing
from tracing.formats import Limits
from tracing.progress import shown
from zkcred_cli.options import force_option, json_option, limit_options, registry_argument


@click.command()
@registry_argument
@click.argument("case")
@click.option("-o", "--output", metavar="FILE", required=True, type=click.Path(path_type=Path))
@force_option
def evidence(folder: Path, case: str, output: Path, force: bool) -> None:
    """Write what a judge needs to replay CASE. This closes the release for good.

    The file holds the release's key and the unmarked base, so its holder could forge any copy.
    Afterwards the release issues no copies, and new suspects give leads only.
    """
    closed = tracing.Registry.open(folder).evidence(case, output, overwrite=force)
    click.echo(
        f"Wrote {output}. It holds the unmarked base and its key: give it only to the judge."
    )
    click.echo(f"Closed: {', '.join(closed)}. No more copies, and new suspects give leads only.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--suspect",
    type=click.Path(path_type=Path),
    help="The model that was traced or, for a case on probes, the file of answers.",
)
@click.option("--head", required=True, metavar="HEX", help="A head of the log, got elsewhere.")
@json_option
@limit_options
def judge(file: Path, suspect: Path | None, head: str, as_json: bool, limits: Limits) -> None:
    """Replay the evidence in FILE, without the registry."""
    from tracing import open_model
    from tracing.judgement.replay import answers_needed

    with shown():
        if suspect is None:
            ruling = tracing.judge(file, head=head, limits=limits)
        elif count := answers_needed(file, head=head, limits=limits):
            from tracing.formats.answers import read_answers

            answers = read_answers(suspect, count)
            ruling = tracing.judge(file, head=head, answers=answers, limits=limits)
        else:
            with open_model(suspect, limits=limits, suspect=True) as weights:
                ruling = tracing.judge(file, weights, head=head, limits=limits)
    if as_json:
        click.echo(msgspec.json.encode(ruling))
        return
    click.echo(f"Confirmed: {ruling.verdict} (case {ruling.case}, budget {ruling.budget})")
    click.echo(ruling.summary)
    for entry in ruling.accused:
        delivery = "proved by a receipt" if entry.delivery_proved else "not proved"
        click.echo(f"  {entry.name}: {entry.tail} tail, bound {entry.bound}, delivery {delivery}")
    click.echo(f"The ledger had spent {ruling.spent} of {ruling.total_budget} with this case.")
    click.echo("Not checked:")
    for gap in ruling.not_checked:
        click.echo(f"  - {gap}")
