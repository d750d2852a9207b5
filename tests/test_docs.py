"""The manual is true: its snippets run, its links and paths exist, and it lists every option."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import click
import pytest

import tracing
from tests.registries import small_model
from zkcred_cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("spec/**/*.md")]
REPOSITORY_PATH = re.compile(
    r"(benchmarks|docs|examples|ml_adapters|spec|tests|tracing|zkcred\w*)/"
)
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Runs one page's blocks in order: Python in one namespace, and each shell block in its own shell.
RUNNER = """
import random, secrets, subprocess, sys
from tests.seeds import shift_generators, shifted
shift_generators()
secrets.token_bytes = random.Random(shifted(0)).randbytes  # the keys of Python blocks' registries
namespace = {"__name__": "__main__"}
for language, code in zip(sys.argv[1::2], sys.argv[2::2]):
    if language == "sh":
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
    else:
        exec(code, namespace)
"""


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(text(page))], ids=lambda page: page.stem
)
def test_every_snippet_runs(page, tmp_path):
    tracing.write_model(small_model(), None, tmp_path / "model.safetensors")
    blocks = [part for block in BLOCK.findall(text(page)) for part in block]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    result = subprocess.run(
        [sys.executable, "-c", RUNNER, *blocks],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_relative_link_resolves():
    links = [
        (page, target)
        for page in ALL_PAGES
        for target in re.findall(r"\]\(([\w./-]+\.\w+|[\w./-]+/)(?:#[^)]*)?\)", text(page))
    ]
    assert links
    assert not [
        (page.name, target) for page, target in links if not (page.parent / target).exists()
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_to_a_section_resolves():
    links = [
        (page.parent / (target or page.name), section)
        for page in ALL_PAGES
        for target, section in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", text(page))
    ]
    assert links
    assert not [(page.name, section) for page, section in links if section not in anchors(page)]


def words_in_backticks():
    for page in ALL_PAGES:
        for quoted in re.findall(r"`([^`\n]+)`", text(page)):
            for word in quoted.split():
                yield page.name, word


def test_every_path_in_backticks_exists():
    paths = [(page, word) for page, word in words_in_backticks() if REPOSITORY_PATH.match(word)]
    assert paths
    assert not [(page, path) for page, path in paths if not (ROOT / path).exists()]


def commands(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_the_reference_names_every_option():
    reference = text(ROOT / "docs/reference.md")
    missing = [
        (command.name, option.opts)
        for command in commands(main)
        for option in command.params
        if isinstance(option, click.Option)
        and not any(re.search(rf"(?<![\w-]){name}(?![\w-])", reference) for name in option.opts)
    ]
    assert not missing
