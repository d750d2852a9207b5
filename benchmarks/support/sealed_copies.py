"""A throwaway registry whose recipients ask for sealed copies, and leaks that aim at segments."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tracing
from tracing.carriers.seal.stripes import Stripes
from tracing.registry.sealing import record_package
from zkcred import SecretKey, UnsupportedModel
from zkcred.arrays import Array, LazyModel, Model
from zkcred.seals import SEGMENTS, SealRequest
from zkcred.seals.request import own_secrets
from zkcred.seals.segments import codeword, parity_sets


class SealedHandout:
    """Recipients are enrolled as they ask for their first copy."""

    def __init__(self, registry: tracing.Registry, scratch: Path, release: str = "v1") -> None:
        self.registry, self.scratch = registry, scratch
        self.release, self.keys = registry.get_release(release), dict[str, SecretKey]()
        self.sites = self.release.carrier("spread").sites

    def beside(self, base: Model, name: str) -> "SealedHandout":
        """Another release, for the same recipients."""
        self.registry.release(base, name=name)
        other = type(self)(self.registry, self.scratch, name)
        other.keys = self.keys
        return other

    def request(self, name: str) -> SealRequest:
        if name not in self.keys:
            self.keys[name] = SecretKey.generate()
            self.registry.enroll(name, self.keys[name].public_key)
        key = self.keys[name]
        return SealRequest.make(
            key, registry=self.registry.id, release=self.release.name, records=self.scratch
        )

    def opened(self, name: str) -> Model:
        """A copy by way of a request, a package and `unseal`."""
        request, package = self.request(name), self.scratch / "package"
        suffix = self.release.layout.suffix if self.release.layout else ".safetensors"
        path = self.scratch / f"{name}-{self.release.name}{suffix}"
        self.release.seal(request, package)
        tracing.unseal(package, path, key=self.keys[name], request=request, records=self.scratch)
        package.unlink()
        return tracing.open_model(path)

    def copy(self, name: str, request: SealRequest | None = None) -> Model:
        """The tensors that `opened` would give, one at a time, with no package written."""
        request = request or self.request(name)
        recipient, seal = self.registry.recipient(name), self.release.seal_carrier()
        with self.registry._store.writing() as log:
            self.release._log_issue(log, recipient)
            if not log.all(tracing.records.Sealed, request=request.id.hex()):
                record_package(log, self.release.name, name, request, request.id)
        secret, _ = own_secrets(self.keys[name], request)
        bits = np.array(codeword(parity_sets(request.id), secret))
        ordinary = self.release.mark(recipient.slot)[0]
        site_of = {each: site for site in self.sites for each in site.names}

        def fetch(tensor: str) -> Array:
            if tensor not in site_of:
                return ordinary[tensor]
            weights = ordinary[tensor]
            zero, one = seal.versions(request, site_of[tensor], weights).reshape(2, *weights.shape)
            return np.where(self.by_weight(tensor, bits == 1), one, zero)

        return LazyModel(ordinary, fetch)

    def by_weight(self, tensor: str, by_segment: Array) -> Array:
        """A value for each of a marked tensor's weights, from one for each segment."""
        [site] = (site for site in self.sites if tensor in site.names)
        stripes = Stripes(self.sites)
        numbers = stripes.place(site.start) // stripes.length
        numbers += np.arange(-(-site.size // stripes.length))
        values = np.repeat(by_segment[numbers % SEGMENTS], stripes.length)[: site.size]
        return values.reshape(tracing.models.describe(self.release.base)[tensor].shape)

    def mixed(self, copies: Sequence[Model], factors: Array) -> Model:
        """Each segment is a sum of the copies, with the factors in its column."""
        marked = {name for site in self.sites for name in site.names}

        def fetch(name: str) -> Array:
            if name not in marked:
                return copies[0][name]
            pairs = zip(copies, factors.astype(np.float32), strict=True)
            return sum(copy[name] * self.by_weight(name, row) for copy, row in pairs)

        return LazyModel(copies[0], fetch)

    def trace(self, suspect: Model, members: Sequence[str], **options: Any) -> dict[str, int]:
        """Trace a leak by `members`, and count who was named and whose secret was read."""
        lazy = type(suspect) is LazyModel
        try:
            finding = self.registry.trace(dict(suspect) if lazy else suspect, **options)
        except UnsupportedModel:
            return {"colluders": len(members), "named": 0, "read": 0, "innocents named": 0}
        named = {entry.name for entry in (*finding.accused, *finding.leads)}
        return {
            "colluders": len(members),
            "named": len(named.intersection(members)),
            "read": len({seal.name for seal in finding.seals if seal.read}),
            "innocents named": len(named.difference(members)),
        }


def drawn(count: int, rng: np.random.Generator) -> Array:
    """Factors that take each segment whole from one of `count` copies."""
    return np.eye(count)[:, rng.integers(count, size=SEGMENTS)]


@contextmanager
def sealed_handout(base: Model, **options: Any) -> Iterator[SealedHandout]:
    with TemporaryDirectory() as scratch:
        registry = tracing.Registry.create(Path(scratch, "registry"), total_budget="1e-2")
        registry.release(base, name="v1", **options)
        yield SealedHandout(registry, Path(scratch))


def summarised(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One row for all the keys under which a leak was traced."""
    leaks = dict.fromkeys((row["model"], row["leak"]) for row in rows)
    summary = []
    for model, leak in leaks:
        trials = [row for row in rows if (row["model"], row["leak"]) == (model, leak)]
        counts = ("colluders", "named", "read", "innocents named")
        totals = {count: sum(row[count] for row in trials) for count in counts}
        proved = sum(row["read"] > 0 for row in trials)
        summary.append(
            {"model": model, "leak": leak, "keys": len(trials), "some read": proved} | totals
        )
    return summary
