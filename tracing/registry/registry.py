"""`Registry`, the operator's one entry point."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import zkcred
from tracing import records
from tracing.budget import DEFAULT_BUDGET, DEFAULT_TOTAL, BudgetLike, format_budget, parse_budget
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Observed, Plan
from tracing.codes import Scheme, require_capacity
from tracing.formats import Layout, ModelFile
from tracing.planner import plan_scheme
from tracing.records.finding import Finding
from tracing.records.receipts import Receipt
from tracing.records.suspects import Answers, probes_digest, suspect_model
from tracing.registry import status
from tracing.registry.log import Recipient
from tracing.registry.names import clean_name, name_key
from tracing.registry.release import Release
from tracing.registry.releasing import certifying, make_release, marks_in
from tracing.registry.store import Store
from zkcred.arrays import Array, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.outputs import PathLike

_LEAST_CAPACITY = 1000


class Registry:
    """One private folder. Threads and processes may share it; each call is atomic."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._releases: dict[str, Release] = {}

    @classmethod
    def create(cls, path: PathLike, *, total_budget: BudgetLike = DEFAULT_TOTAL) -> "Registry":
        """`total_budget` bounds the chance that this registry ever names an innocent."""
        return cls(Store.create(Path(path), format_budget(parse_budget(total_budget))))

    @classmethod
    def open(cls, path: PathLike) -> "Registry":
        return cls(Store(Path(path)))

    def __repr__(self) -> str:
        return f"<Registry {self.path}>"

    @property
    def path(self) -> Path:
        return self._store.folder

    @property
    def id(self) -> str:
        """A public name for this registry, in hex."""
        return self._store.created.registry

    def head(self) -> str:
        """The hash of the whole log, in hex. Publish it: a judge needs one from outside."""
        with self._store.reading() as log:
            return log.head().hex()

    def status(self) -> status.Status:
        with self._store.reading() as log:
            return status.summarise(log)

    def verify(self) -> None:
        """Replay the hash chain and hash every stored file. Raise if anything has changed."""
        status.verify(self._store)

    def require_outside(self, output: PathLike) -> None:
        """Refuse an output that would land among the registry's own files."""
        self._store.require_outside(output)

    def enroll(self, name: str, public_key: zkcred.PublicKey | None = None) -> None:
        """Add a recipient. It needs a public key only to log in and to sign receipts."""
        self.enroll_many([(name, public_key)])

    def enroll_many(self, entries: Iterable[str | tuple[str, zkcred.PublicKey | None]]) -> None:
        """Add all of the names, or pairs of a name and a public key, or else none of them."""
        if isinstance(entries, str):
            raise MalformedInput("enroll_many takes a list of names; for one name, call enroll")
        pairs = ((entry, None) if isinstance(entry, str) else entry for entry in entries)
        recipients = [(clean_name(name), _key_text(key)) for name, key in pairs]
        if not recipients:
            raise MalformedInput("there is nobody to enroll; give at least one name")
        with self._store.writing() as log:
            log.append(records.Enrolled(recipients))

    def revoke(self, name: str) -> None:
        """Stop new copies and logins. The copies that it has stay traceable."""
        with self._store.writing() as log:
            recipient = log.recipient(name)
            if not recipient.revoked:
                log.append(records.Revoked(recipient.name))

    def recipients(self) -> list[Recipient]:
        with self._store.reading() as log:
            return log.recipients()

    def recipient(self, name: str) -> Recipient:
        with self._store.reading() as log:
            return log.recipient(name)

    def recipient_for(self, public_key: zkcred.PublicKey) -> Recipient | None:
        """Who may log in with this key: nobody, if it is unknown or revoked."""
        with self._store.reading() as log:
            recipient = log.find("public_key", _key_text(public_key))
        return None if recipient is None or recipient.revoked else recipient

    def choose_capacity(self, capacity: int | None = None) -> int:
        """Check a release's capacity, or give the default: twice the roster, at least 1,000."""
        with self._store.reading() as log:
            enrolled = log.enrolled()
        if capacity is None:
            return max(_LEAST_CAPACITY, 2 * enrolled)
        require_capacity(capacity)
        if capacity < enrolled:
            raise MalformedInput(
                f"{enrolled:,} are enrolled, so the capacity must be at least that"
            )
        return capacity

    def release(
        self,
        state: ModelLike,
        *,
        name: str,
        colluders: int = 8,
        capacity: int | None = None,
        trained_on: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        scheme: Scheme | None = None,
        plans: Sequence[Plan] | None = None,
        leads_only: bool = False,
        layout: Layout | None = None,
        answers: Sequence[Answers] = (),
    ) -> Release:
        """Store an unmarked base, and commit to how its copies are marked and traced.

        `trained_on` names releases whose copies went into this base; they give leads only from now
        on. `exclude` holds glob patterns of tensors to leave unmarked. `scheme` replaces the code
        planned for `colluders`, and `plans` replaces the spread carrier altogether. `answers` are
        the base's own to older releases' probes, and show marks that its weights do not.
        """
        name, capacity = clean_name(name), self.choose_capacity(capacity)
        if plans is None:
            plans = [spread_plan(scheme or plan_scheme(capacity, colluders), _texts(exclude))]
        elif scheme or exclude:
            raise MalformedInput("with `plans`, give the scheme and exclusions in each plan")
        make_release(
            self._store,
            as_model(state),
            name=name,
            capacity=capacity,
            plans=plans,
            older=self.releases(),
            trained_on=sorted({self.get_release(source).name for source in _texts(trained_on)}),
            answers=answers,
            leads_only=leads_only,
            layout=layout or (state.layout if isinstance(state, ModelFile) else None),
        )
        return self.get_release(name)

    def require_unmarked(self, state: ModelLike) -> None:
        """Refuse a training run's next base if it carries marks that could still certify anyone."""
        sources = certifying(self._store, self.releases())
        if marked := marks_in(self._store, sources, as_model(state)):
            release = marked[0]
            raise UnsupportedModel(
                f"the next round's model carries the marks of {release.name}, so its copies would "
                f"point to {release.name}'s recipients; keep their copies out of the training, or "
                f"start a federation with trained_on={release.name!r}"
            )

    def releases(self) -> list[Release]:
        with self._store.reading() as log:
            recorded = log.all(records.Released)
        for terms in recorded:
            if terms.name not in self._releases:
                self._releases[terms.name] = Release(self._store, terms)
        return [self._releases[terms.name] for terms in recorded]

    def get_release(self, name: str) -> Release:
        releases = self.releases()
        for release in releases:
            if name_key(release.name) == name_key(clean_name(name)):
                return release
        known = ", ".join(release.name for release in releases) or "none"
        raise MalformedInput(f"there is no release {name!r}; this registry has: {known}")

    def file_receipt(self, receipt: Receipt) -> str:
        """Verify and log a receipt, and return who signed it."""
        digest = receipt.digest.hex()
        with self._store.reading() as log:
            holders = log.holders(digest)
            if not holders:
                raise MalformedInput("this receipt is for a model that this registry did not issue")
            [(slot, release)] = holders.items()
            signer = log.recipient(log.name_of(slot))
            if release not in [covered.name for covered in log.releases_at(receipt.head)]:
                raise MalformedInput(
                    f"this receipt's head is not one that the log has had since {release} was "
                    "released; sign again with the output of `zkcred head`"
                )
        if signer.public_key is None:
            raise MalformedInput(f"{signer.name!r} was enrolled without a key, so cannot sign")
        receipt.verify(zkcred.PublicKey.parse(signer.public_key))
        proof = records.proof_hash(receipt.proof)
        with self._store.writing() as log:
            if log.proof(proof) is None:
                log.keep_proof(proof, receipt.proof)
                log.append(
                    records.Receipted(release, signer.name, digest, receipt.head.hex(), proof)
                )
        return signer.name

    def probes(
        self, release: str, *, count: int, labels: bool = False, kind: str | None = None
    ) -> Array:
        """Inputs to put to a suspect. They are logged, which fixes their number beforehand."""
        source = self.get_release(release)
        carriers = dict(source.probed_carriers())
        if kind:
            source.carrier_terms(kind)  # refuses a carrier that the release lacks
            carriers = {kind: carriers[kind]} if kind in carriers else {}
        if not carriers:
            raise UnsupportedModel(
                f"{source.name} has no carrier that shows in a model's answers; "
                "make the release with ml_adapters.pytorch.release"
            )
        # Few suspects show their features, so such a carrier is probed only for want of another.
        kind = min(carriers, key=lambda each: Observed.FEATURES in carriers[each].observes)
        probes = carriers[kind].probes(count, carriers[kind].answer_kind(labels=labels))
        record = records.Probed(source.name, kind, count, labels, probes_digest(probes))
        with self._store.writing() as log:
            logged = [(each.release, each.digest) for each in log.all(records.Probed)]
            if (source.name, record.digest) not in logged:
                log.append(record)
        return probes

    def trace(
        self,
        suspect: ModelLike | None = None,
        *,
        answers: Answers | Sequence[Answers] = (),
        budget: BudgetLike = DEFAULT_BUDGET,
    ) -> Finding:
        """Charge `budget`, the chance of naming any innocent, and score every release that fits.

        The same question again returns the stored case, free.
        """
        from tracing.registry.investigation import investigate

        answers = [answers] if isinstance(answers, Answers) else answers
        if suspect is None and not answers:
            raise MalformedInput("there is nothing to trace; give a model, or answers to probes")
        weights = None if suspect is None else suspect_model(suspect)
        return investigate(self._store, self.releases(), weights, answers, parse_budget(budget))

    def finding(self, case: str) -> Finding:
        with self._store.reading() as log:
            return status.stored_finding(log, case)

    def evidence(self, case: str, path: PathLike, *, overwrite: bool = False) -> list[str]:
        """Write what a judge needs to replay a case, and return the releases that this closes."""
        from tracing.registry.disclosure import disclose

        return disclose(self._store, case, Path(path), overwrite)

    def report(self, case: str) -> str:
        """One self-contained HTML page on a case."""
        from tracing.registry.report import render

        return render(self.finding(case), self.status())


def _key_text(key: zkcred.PublicKey | None) -> str | None:
    if key is not None and not isinstance(key, zkcred.PublicKey):
        raise MalformedInput(f"a public key is a zkcred.PublicKey, not a {type(key).__name__}")
    return None if key is None else str(key)


def _texts(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
