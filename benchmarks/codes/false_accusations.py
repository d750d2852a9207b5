"""How often innocents are named at a test budget of 0.05, beside two broken controls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
from scipy.stats import binomtest

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from tracing import decoders
from tracing.certificates.accusation import Accusation, accuse, standard_scores
from tracing.codes import Code, Scheme, default_scheme, paper_scheme
from tracing.decoders import soft
from tracing.decoders.tables import Decoding, Values
from tracing.forecast.simulation import ATTACKS, forge

BUDGET = Fraction(1, 20)
SIGNIFICANCE = 1e-3
# A short code and few recipients, so that innocents are often among the hard decoder's given rows.
LENGTH, COLLUDERS, RECIPIENTS = 128, 3, 24
VICTIM = RECIPIENTS - 1
REPORTS = 40
SCHEMES = {"default": default_scheme(LENGTH, COLLUDERS), "paper": paper_scheme(LENGTH, COLLUDERS)}

Generator = np.random.Generator
Forger = Callable[[Code, Generator], Values]
# Traces a word at a budget. Returns whether an innocent was named, and what the report gave away.
Submit = Callable[[Values, Fraction], tuple[bool, float]]


def collude(attack: str, code: Code, rng: Generator) -> Values:
    return forge(code.rows(range(COLLUDERS)), attack, 0.04, rng)


def lookalike(code: Code, rng: Generator) -> Values:
    """The copy of a recipient who does not exist, made by someone who knows the biases."""
    return np.where(rng.random(code.scheme.length) < code.biases, 1.0, -1.0)


def rare_bits(code: Code, rng: Generator) -> Values:
    """Knowing the biases, bet on the rare bit at a few positions, for the heaviest tail."""
    bets = np.sign(0.5 - code.biases) * rng.exponential(size=code.scheme.length) ** 2
    return np.where(rng.random(len(bets)) < 0.2, bets, np.nan)


FORGERS: dict[str, Forger] = {
    **{attack: partial(collude, attack) for attack in ATTACKS},
    "inverted": lambda code, rng: -collude("interleaving", code, rng),
    "framing by a lookalike": lookalike,
    "framing by rare bits": rare_bits,
}


def investigate(values: Values, code: Code, budget: Fraction) -> Accusation:
    return accuse(values, code, np.arange(RECIPIENTS), capacity=RECIPIENTS, budget=budget)


def names_innocent(found: Accusation) -> bool:
    return any(hit.slot >= COLLUDERS for hit in found.hits)


def one_forgery(forger: Forger, code: Code, rng: Generator) -> bool:
    return names_innocent(investigate(forger(code, rng), code, BUDGET))


def learn_from_reports(submit: Submit, code: Code, rng: Generator) -> bool:
    """Submit words, then a blend weighted by what their reports showed. All share the budget."""
    budget, words, signals, named = BUDGET / REPORTS, [], [], False
    for _ in range(REPORTS - 1):
        flips = rng.choice([-1, 1], code.scheme.length, p=[0.3, 0.7])
        words.append(collude("coin flip", code, rng) * flips)
        framed, signal = submit(words[-1], budget)
        named |= framed
        signals.append(signal)
    blend = (np.array(signals) - np.mean(signals)) @ np.array(words)
    return named or submit(blend, budget)[0]


def campaign(sees_scores: bool, code: Code, rng: Generator) -> bool:
    """The attacker uses the victim's score if it is shown, and otherwise every number that is."""

    def submit(values: Values, budget: Fraction) -> tuple[bool, float]:
        found = investigate(values, code, budget)
        shown = {hit.slot: hit.score for hit in (*found.hits, *found.leads)}
        if sees_scores:
            shown[VICTIM] = standard_scores(values, code, [VICTIM])[0]
        thresholds = sum(entry.score or 0 for entry in found.thresholds)
        return names_innocent(found), shown.get(VICTIM, thresholds + sum(shown.values()))

    return learn_from_reports(submit, code, rng)


@contextmanager
def peeking() -> Iterator[None]:
    """Break the soft decoder: it drops a few positions that count against the victim's row."""

    def decode(readings: Values, code: Code, capacity: int) -> Decoding:
        table = soft.decode(readings, code, capacity).table
        table[np.argsort(table * (code.row(VICTIM) - code.biases))[: LENGTH // 16]] = 0
        return Decoding(table)

    with mock.patch.dict(decoders._DECODERS, soft=decode):
        yield


def binomial_test(scheme: Scheme, trial: Callable[[Code, Generator], bool], keys: int) -> Row:
    """Run `trial` on fresh keys, and test whether it names innocents more often than it may."""
    rng = np.random.default_rng(0)
    return against_budget(sum(trial(Code(scheme, rng.bytes(32)), rng) for _ in range(keys)), keys)


def against_budget(named: int, keys: int) -> Row:
    chance = float(binomtest(named, keys, float(BUDGET), alternative="greater").pvalue)
    return {"keys": keys, "named": named, "rate": named / keys, "passes": chance > SIGNIFICANCE}


def with_peeking(keys: int) -> Row:
    with peeking():
        return binomial_test(SCHEMES["default"], partial(one_forgery, FORGERS["majority"]), keys)


def cells(settings: Settings) -> dict[str, Cell]:
    keys, default = settings.pick(1000, 20_000), SCHEMES["default"]
    cases = [*(("default", attack) for attack in FORGERS), ("paper", "framing by rare bits")]
    tests: dict[str, Callable[[], Row]] = {
        f"{name}: {attack}": partial(
            binomial_test, SCHEMES[name], partial(one_forgery, FORGERS[attack]), keys
        )
        for name, attack in cases
    }
    tests[f"default: learning from {REPORTS} reports"] = partial(
        binomial_test, default, partial(campaign, False), keys // 20
    )
    tests["control: reports show the victim's score"] = partial(
        binomial_test, default, partial(campaign, True), keys // 100
    )
    tests["control: a decoder peeks at the row"] = partial(with_peeking, keys)
    return {name: partial(_labelled, name, test) for name, test in tests.items()}


def _labelled(name: str, test: Callable[[], Row]) -> list[Row]:
    return [{"case": name, **test()}]


EXPERIMENT = Experiment(
    "False accusations", cells, [Table(note="Every case must pass, and both controls must fail.")]
)

if __name__ == "__main__":
    main(EXPERIMENT)
