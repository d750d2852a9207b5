"""evidence and judge."""

from pathlib import Path

import click
import msgspec

import tracing
import zkcred
from tracing.formats import Limits
from tracing.progress import shown
from zkcred.outputs import require_free
from zkcred_cli.options import (
    PATH,
    force_option,
    json_option,
    limit_options,
    open_parent,
    open_suspect,
    parent_option,
    registry_argument,
)
from zkcred_cli.prompts import ask_to_publish, confirm, yes_option


@click.command()
@registry_argument
@click.argument("case")
@click.option("-o", "--output", metavar="FILE", required=True, type=PATH)
@click.option("--public", is_flag=True, help="Write only the secrets that were read from seals.")
@force_option
@yes_option
def evidence(folder: Path, case: str, output: Path, public: bool, force: bool, yes: bool) -> None:
    """Write what a judge needs to replay CASE.

    The file holds the unmarked base and the accused's rows, so those rows give leads only from then
    on. Other recipients stay certified. A release of format 1 must give up its key, and is closed.
    A case that certifies nobody is exported for its leads, which the judge replays as leads.

    With --public, the file may be shown to anyone, and nothing changes in the registry.
    """
    registry = tracing.Registry.open(folder)
    require_free(output, overwrite=force)
    if public:
        names = registry.public_evidence(case, output, overwrite=force)
        click.echo(f"Wrote {output}, with the secret of {', '.join(names)}. Anyone may see it.")
        return
    closed = {release.name for release in registry.status().releases if release.closed}
    if closing := [name for name in registry.closed_by_evidence(case) if name not in closed]:
        confirm(
            f"{', '.join(closing)} was made in format 1, so its evidence holds its key and all "
            "names. It will be closed: no more copies, and new suspects give leads only.",
            yes,
        )
    whole = registry.evidence(case, output, overwrite=force)
    click.echo(f"Wrote {output}. It holds the unmarked base: give it only to the judge.")
    if whole:
        click.echo(f"Closed: {', '.join(whole)}. To serve new recipients, release the model again.")
    else:
        click.echo(
            "The rows that it opens give leads only from now on; `zkcred status` lists them."
        )
    ask_to_publish(registry)


@click.command()
@click.argument("file", type=PATH)
@click.option(
    "--suspect",
    type=PATH,
    help="The model that was traced or, for a case on answers, their file or transcript.",
)
@click.option(
    "--head",
    metavar="HEX",
    help="The latest head that the operator published, got from where it was published.",
)
@click.option(
    "--recipient",
    type=PATH,
    metavar="PUB",
    help="For public evidence, and alone: the accused's .pub file, got from elsewhere.",
)
@click.option("--registry", metavar="ID", help="With --recipient: the registry in dispute.")
@click.option("--release", metavar="V", help="With --recipient: the release in dispute.")
@parent_option
@json_option
@limit_options
def judge(
    file: Path,
    suspect: Path | None,
    head: str | None,
    recipient: Path | None,
    registry: str | None,
    release: str | None,
    parent: Path | None,
    as_json: bool,
    limits: Limits,
) -> None:
    """Replay the evidence in FILE, without the registry."""
    if recipient is not None:
        if (suspect, head, parent) != (None, None, None):
            raise click.UsageError("Public evidence needs no suspect, head or parent.")
        key = zkcred.PublicKey.load(recipient)
        _show_public(tracing.judge_public(file, key, registry=registry, release=release), as_json)
        return
    if head is None or (registry, release) != (None, None):
        raise click.UsageError("Give --head HEX or, for public evidence, --recipient PUB.")
    if zkcred.seals.is_public_evidence(file):
        raise click.UsageError("This is public evidence; give --recipient PUB, and no --head.")
    from tracing.judgement.replay import open_case, replay

    with shown(), open_case(file, head, limits) as case:
        if case.transcript():
            from ml_adapters.llm.endpoints import replay_transcript

            ruling = replay_transcript(case, suspect)
        elif suspect is None:
            ruling = replay(case)
        elif count := case.answers_needed():
            from tracing.formats.answers import read_answers

            ruling = replay(case, answers=read_answers(suspect, count))
        else:
            with open_suspect(suspect, limits) as weights, open_parent(parent, limits) as public:
                ruling = replay(case, weights, parent=public)
    if as_json:
        click.echo(msgspec.json.encode(ruling))
        return
    click.echo(f"Confirmed: {ruling.verdict} (case {ruling.case}, budget {ruling.budget})")
    click.echo(ruling.summary)
    for entry in ruling.accused:
        delivery = "proved by a receipt" if entry.delivery_proved else "not proved"
        click.echo(f"  {entry.name}: {entry.tail} tail, bound {entry.bound}, delivery {delivery}")
        for copy in entry.copies:
            if copy.converted:
                signed = "signed for" if copy.receipt else "no receipt"
                click.echo(f"    converted to {copy.converted!r}, digest {copy.digest}: {signed}")
    for lead in ruling.leads:
        click.echo(f"  {lead.name}: lead, score {lead.score:.1f}, no bound: {lead.reason}")
    for caution in ruling.cautions:
        click.echo(f"Caution: {caution}")
    click.echo(f"The registry had spent {ruling.spent} of {ruling.total_budget} with this case.")
    _list_gaps(ruling.not_checked)


def _show_public(ruling: "tracing.PublicJudgement", as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(ruling))
        return
    click.echo(f"Confirmed: a secret of the key {ruling.recipient} was disclosed.")
    for each in ruling.shown:  # the recipient wrote the name, so it is shown with escapes
        click.echo(f"  It is for the release {each.release!r} of the registry {each.registry}.")
    click.echo(ruling.summary)
    _list_gaps(ruling.not_checked)


def _list_gaps(not_checked: tuple[str, ...]) -> None:
    click.echo("Not checked:")
    for gap in not_checked:
        click.echo(f"  - {gap}")
