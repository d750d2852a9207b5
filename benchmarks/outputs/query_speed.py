"""Each step of tracing SmolLM2-135M-Instruct's API, through Python and the command line.

The server is llama.cpp's, on one thread. The commands' times are whole, start-up included.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import fine_tunes
from benchmarks.support.handouts import RECIPIENTS, Handout, handout
from benchmarks.support.llama_server import served, to_served_gguf
from benchmarks.support.processes import watched_python
from benchmarks.weights.features import Clock
from ml_adapters import llm
from tracing import open_model

# Sampled text at the default strength is never enough, so all of those tokens are asked for.
_SIZES = {"256 tokens, top 5": ("logprobs", 256), "4,000 tokens, sampled": ("sampled", 4000)}
_OTHER_BUDGET = "9e-7"  # makes a new question, which is not answered from the log


def _in_python(out: Handout, url: str, answers: str, tokens: int) -> Mapping[str, float]:
    clock, registry, transcript = Clock(), out.registry, out.scratch / "python.jsonl"
    asking: Any = {"answers": answers, "max_tokens": tokens, "transcript": transcript}
    with clock("trace --endpoint"):
        llm.trace_endpoint(registry, url, release="v1", **asking)
    with clock("trace --transcript"):
        finding = llm.trace_transcript(registry, transcript, budget=_OTHER_BUDGET)
    if finding.accused:
        registry.evidence(finding.case, out.scratch / "evidence")
        with clock("judge"):
            llm.judge(out.scratch / "evidence", head=registry.head())
    with clock("audit --tokens"):
        llm.forecast_tokens(out.release, out.release.layout)
    return clock.least


def _commands(out: Handout, url: str, answers: str, tokens: int) -> Mapping[str, list[object]]:
    trace = ["trace", out.registry.path, "--transcript", out.scratch / "command.jsonl"]
    asking = ["--release", "v1", "--answers-as", answers, "--max-tokens", tokens]
    return {
        "trace --endpoint": [*trace, "--endpoint", url, *asking],
        "trace --transcript": [*trace, "--budget", _OTHER_BUDGET],
        "judge": ["judge", out.scratch / "evidence", "--head", out.registry.head()],
        "audit --tokens": ["audit", out.registry.path, "v1", "--tokens"],
    }


def _measure(size: str) -> Iterator[Row]:
    folder = fine_tunes.folder(fine_tunes.SMOLLM_INSTRUCT)
    with open_model(folder) as base, handout(base) as out:
        file = to_served_gguf(out.copy(RECIPIENTS[0]), folder, out.scratch / "F16.gguf")
        with served(file) as url:
            python = _in_python(out, url, *_SIZES[size])
            commands = _commands(out, url, *_SIZES[size])
            for step, seconds in python.items():
                used, _ = watched_python("-m", "zkcred_cli", *commands[step])
                times = {"Python": seconds, "command": used["wall s"]}
                yield {"answers": size, "step": step} | times | {"peak MB": used["peak MB"]}


def _cells(settings: Settings) -> Mapping[str, Cell]:
    return {size: partial(_measure, size) for size in _SIZES}


EXPERIMENT = Experiment("Speed of tracing an API", _cells, [Table(note="Wall seconds, one run.")])

if __name__ == "__main__":
    main(EXPERIMENT)
