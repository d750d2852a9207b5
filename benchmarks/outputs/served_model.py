"""Trace SmolLM2-135M-Instruct through llama.cpp's server, which must be on the PATH."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import asdict

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import fine_tunes, llama_cpp
from benchmarks.support.handouts import RECIPIENTS, handout, outcome, summarised
from benchmarks.support.llama_server import served, to_served_gguf
from ml_adapters import llm
from tracing import attacks, open_model
from tracing.audit.rehearsal import trial_release


@dataclass(frozen=True)
class ServedLeak:
    kind: str  # of the GGUF file
    max_tokens: int
    asking: Mapping[str, Any] = field(default_factory=dict)
    copies: int = 1  # that are averaged; none stands for the unmarked base
    strength: float = 1


STRONG = 4.4
LEAKS = {
    "F16, top 5": ServedLeak("F16", 1000, {"top": 5}),
    "Q8_0, top 5": ServedLeak("Q8_0", 4000, {"top": 5}),
    "average of three, F16, top 5": ServedLeak("F16", 2000, {"top": 5}, copies=3),
    "Q4_K_M, top 20": ServedLeak("Q4_K_M", 64_000, {"top": 20}),
    "F16, greedy text": ServedLeak("F16", 2000, {"answers": "greedy"}),
    "F16, sampled text": ServedLeak("F16", 30_000, {"answers": "sampled"}, strength=STRONG),
    "F16, chat, top 5": ServedLeak("F16", 1000, {"api": "chat", "top": 5}),
    "unmarked base, F16, top 5": ServedLeak("F16", 1000, {"top": 5}, copies=0),
}


def measure(name: str) -> list[Row]:
    leak, folder = LEAKS[name], fine_tunes.folder(fine_tunes.SMOLLM_INSTRUCT)
    members = RECIPIENTS[: leak.copies]
    with open_model(folder) as base, handout(base, strength=leak.strength) as out:
        weights = attacks.average([out.copy(each) for each in members]) if members else base
        file = to_served_gguf(weights, folder, out.scratch / "F16.gguf")
        if leak.kind != "F16":
            file = llama_cpp.quantise(file, out.scratch / "quantised.gguf", leak.kind)
        with served(file) as url:
            trace = partial(
                llm.trace_endpoint,
                out.registry,
                url,
                release=out.release.name,
                transcript=out.scratch / "transcript.jsonl",
                max_tokens=leak.max_tokens,
                colluders=max(leak.copies, 1),
                parallel=16,
                **leak.asking,
            )
            start = time.process_time()
            row = outcome(trace, members)
            return [{"leak": name} | row | {"tracer's CPU s": time.process_time() - start}]


def forecast(strength: float) -> list[Row]:
    """What `audit --tokens` says, under a fresh key."""
    with open_model(fine_tunes.folder(fine_tunes.SMOLLM_INSTRUCT)) as base:
        release = trial_release(base, 8, len(RECIPIENTS), (), None, strength)
        return [{"strength": strength} | asdict(llm.forecast_tokens(release, base.layout))]


def cells(settings: Settings) -> Mapping[str, Cell]:
    work: dict[str, Cell] = {}
    for key in range(settings.pick(1, 10)):
        work |= {f"{name}, key {key}": partial(measure, name) for name in LEAKS}
        for strength in (1, STRONG):
            work[f"forecast at strength {strength}, key {key}"] = partial(forecast, strength)
    return work


EXPERIMENT = Experiment(
    "A served language model",
    cells,
    [
        Table("Who is named", lambda rows: summarised([r for r in rows if "leak" in r], "leak")),
        Table("Each trial", lambda rows: [row for row in rows if "leak" in row]),
        Table("Forecasts", lambda rows: [row for row in rows if "strength" in row]),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
