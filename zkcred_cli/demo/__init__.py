"""`zkcred demo`."""

import itertools
import shlex
import shutil
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import click

from tracing.formats import Limits, open_model
from tracing.progress import shown
from zkcred.outputs import staged
from zkcred_cli.options import PATH, limit_options


@click.command()
@click.option("--model", type=PATH, help="Use this model, and skip training.")
@click.option("-o", "--output", metavar="FOLDER", type=PATH, help="A new folder for the files.")
@limit_options
def demo(model: Path | None, output: Path | None, limits: Limits) -> None:
    """Watch ten stations get a model, three leak it, and a judge confirm the trace.

    It ends with a sealed copy, whose leak anyone can prove without trusting the operator.
    """
    from zkcred_cli.demo.story import tell

    steps, width = itertools.count(1), min(100, shutil.get_terminal_size().columns)

    def say(text: str) -> None:
        lines = textwrap.wrap(text, width - 3, break_on_hyphens=False)
        click.echo(f"{next(steps)}. " + "\n   ".join(lines))

    with shown(), ExitStack() as stack:
        given = stack.enter_context(open_model(model, limits=limits)) if model else None
        if output:
            folder = stack.enter_context(staged(output, private=True))
            folder.mkdir()
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zkcred-demo-")))
        outcome = tell(folder, say, given, limits)
    caught = len(set(outcome.accused) & set(outcome.colluders))
    click.echo(
        f"\nNamed: {caught} of the {len(outcome.colluders)} colluders, "
        f"and {len(outcome.accused) - caught} of the other stations."
    )
    if not output:
        click.echo("To keep the copies, the evidence and the report: zkcred demo -o FOLDER")
        return
    click.echo(f"The report is {output / 'report.html'}.")
    if outcome.evidence:
        evidence, leak = (str(output / path.name) for path in (outcome.evidence, outcome.leak))
        replay = ["zkcred", "judge", evidence, "--suspect", leak, "--head", outcome.head]
        click.echo(f"To be the judge: {shlex.join(replay)}")
    if outcome.public:
        proof, key = (str(output / path.name) for path in outcome.public)
        check = ["zkcred", "judge", proof, "--recipient", key]
        click.echo(f"To check the public proof: {shlex.join(check)}")
