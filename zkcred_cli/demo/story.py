"""The story that `zkcred demo` tells: three colluders and a judge, and then a public proof."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import numpy as np

import tracing
import zkcred
from tracing import attacks, identity_marks, open_model, write_model
from tracing.extras import MissingExtra
from tracing.formats import Limits
from zkcred.arrays import Model
from zkcred.outputs import write_bytes
from zkcred_cli.demo.sealed_ending import PublicProof, prove_in_public

STATIONS = [f"station-{number:02}" for number in range(1, 11)]
ROUNDS = 20
SNAPSHOTS = 6000

_RELEASE = "demo"

Say: TypeAlias = Callable[[str], None]  # tells the next step


@dataclass(frozen=True)
class Ending:
    """Who really leaked, who was named, and what a judge needs to check it again."""

    colluders: list[str]
    accused: list[str]
    head: str
    leak: Path
    evidence: Path | None
    public: PublicProof | None


def tell(folder: Path, say: Say, model: Model | None, limits: Limits) -> Ending:
    """Play the story in the empty `folder`, on `model` or else on one that the stations train."""
    registry = tracing.Registry.create(folder / "registry")
    keys = {name: zkcred.SecretKey.generate() for name in STATIONS}
    public_keys = {name: key.public_key for name, key in keys.items()}
    registry.enroll_many(public_keys.items())
    say("Ten stations make credentials and are enrolled.")

    release = None
    if model is not None:
        say("Training is skipped, since you gave a model.")
    else:
        try:
            release = _train(registry, public_keys, say)
        except MissingExtra as missing:
            say(f"Training is skipped, and a small untrained model stands in. {missing}")
    check = _check_credential if release is None else _check_identity
    release = release or registry.release(_untrained() if model is None else model, name=_RELEASE)

    head, suffix = registry.head(), release.layout.suffix if release.layout else ".safetensors"
    colluders = sorted(secrets.SystemRandom().sample(STATIONS, 3))
    copies = {name: folder / f"{name}{suffix}" for name in STATIONS}
    for name, path in copies.items():
        digest = release.save(name, path)
        registry.file_receipt(tracing.Receipt.sign(keys[name], digest, head))
    say("Each station gets its own fingerprinted copy, and signs a receipt for it.")

    with open_model(copies[STATIONS[0]], limits=limits) as copy:
        check(copy, keys, say)

    leak = folder / f"leak{suffix}"
    with ExitStack() as stack:
        pooled = [
            stack.enter_context(open_model(copies[name], limits=limits)) for name in colluders
        ]
        write_model(attacks.quantised(attacks.average(pooled), 8), release.layout, leak)
    say(f"Drawn at random, {', '.join(colluders)} average their copies and leak that in 8 bits.")

    accused, evidence = _investigate(registry, leak, head, limits, say)
    public = prove_in_public(registry, release, leak.with_stem("second-leak"), say, limits)
    return Ending(colluders, accused, head, leak, evidence, public)


def _train(
    registry: tracing.Registry, public_keys: Mapping[str, zkcred.PublicKey], say: Say
) -> tracing.Release:
    from ml_adapters.gnss import fewshot, stations
    from ml_adapters.gnss.episodes import Episodes
    from ml_adapters.pytorch.training import workbench

    say(
        f"They train a GNSS interference classifier for {ROUNDS} rounds, on simulated signals. "
        "Every model sent out is marked."
    )
    module = fewshot.encoder()
    data = stations.share_out(stations.simulated_images(SNAPSHOTS, 0), STATIONS, 2.0, seed=0)
    federation = tracing.Federation.create(registry, module.state_dict(), name=_RELEASE)
    able = stations.train_stations(
        federation, module, data, public_keys, rounds=ROUNDS, episodes=Episodes(5, 3, 3)
    )
    with workbench(module, federation.base) as bench:
        test = stations.simulated_images(600, 1, balanced=True)
        accuracy = fewshot.episode_accuracy(bench.module, test, Episodes())
    say(
        f"{len(able)} stations had the data to train. "
        f"Five-way five-shot accuracy on fresh simulated signals is {accuracy:.1%}."
    )
    return federation.finish()


def _untrained() -> Model:
    random, model = np.random.default_rng(0), {}
    for layer, (inputs, outputs) in enumerate(pairwise([128, 512, 384, 256, 6])):
        weight = random.normal(0, inputs**-0.5, (outputs, inputs))
        model[f"layers.{layer}.weight"] = weight.astype(np.float32)
    return model


def _check_identity(copy: Model, keys: Mapping[str, zkcred.SecretKey], say: Say) -> None:
    for key in keys.values():
        identity_marks.verify(key.public_key, identity_marks.prove(key, copy), copy)
    say(
        "Each station proves in zero knowledge that it holds the key of an identity mark in the "
        "model. All ten proofs verify."
    )


def _check_credential(copy: Model, keys: Mapping[str, zkcred.SecretKey], say: Say) -> None:
    key, digest = keys[STATIONS[0]], zkcred.digest(copy)
    proof = key.prove(digest)
    key.public_key.verify(proof, digest)
    say(
        f"{STATIONS[0]} proves in zero knowledge that it holds its credential. "
        f"The proof of {len(proof):,} bytes, bound to its copy, verifies."
    )


def _investigate(
    registry: tracing.Registry, leak: Path, head: str, limits: Limits, say: Say
) -> tuple[list[str], Path | None]:
    with open_model(leak, limits=limits, suspect=True) as suspect:
        finding = registry.trace(suspect)
        say(f"The operator traces the leak: {finding.verdict}. {finding.summary()}")
        evidence = leak.with_name("case.evidence") if finding.accused else None
        if evidence:
            registry.evidence(finding.case, evidence)
            judgement = tracing.judge(evidence, suspect, head=head, limits=limits)
            bounds = ", ".join(f"{entry.bound} for {entry.name}" for entry in judgement.accused)
            say(
                "A judge replays the evidence offline and confirms it. The chance that an innocent "
                f"scores so high is at most {bounds}."
            )
    write_bytes(leak.with_name("report.html"), registry.report(finding.case).encode())
    return sorted(entry.name for entry in finding.accused), evidence
