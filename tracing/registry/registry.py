"""`Registry`, the operator's one entry point."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

from msgspec.structs import replace

import zkcred
from tracing import records
from tracing.budget import DEFAULT_TOTAL, BudgetLike, format_budget, parse_budget, parse_spent
from tracing.carriers.catalogue import spread_plan
from tracing.carriers.interface import Plan
from tracing.codes import Scheme, require_capacity
from tracing.formats import Layout, ModelFile
from tracing.planner import plan_scheme
from tracing.records.finding import NOT_ALL_READ, Finding
from tracing.records.receipts import Receipt, parse_head
from tracing.records.suspects import Answers, Transcript, suspect_model
from tracing.registry import enrolment, status
from tracing.registry.cases import shown_finding
from tracing.registry.filing import file_receipt
from tracing.registry.log import Log, Recipient
from tracing.registry.names import clean_name, name_key
from tracing.registry.parents import ask_for_parent
from tracing.registry.probing import draw_probes
from tracing.registry.refusals import screen
from tracing.registry.release import Release
from tracing.registry.releasing import make_release
from tracing.registry.store import Store
from zkcred.arrays import Array, ModelLike, as_model
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_LEAST_CAPACITY = 1000
_REFUSED_ROUND = (
    "the next round's model carries the marks of {release}, so its copies would point to "
    "{release}'s recipients; keep their copies out of the training, or start a federation with "
    "trained_on={release!r}"
)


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

    @classmethod
    def restore(cls, backup: PathLike, path: PathLike, *, head: str) -> "Registry":
        """Make the registry at `path` from a `backup`. `head` is the latest one that was published.

        If the backup is older than that, it certifies nobody until you `reconcile` it.
        """
        from tracing.registry.backups import restore_backup

        restore_backup(Path(backup), Path(path), parse_head(head))
        return cls.open(path)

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
            return status.summarise(self._store, log, self._releases_in(log))

    def budget_left(self) -> str:
        with self._store.reading() as log:
            return format_budget(log.left())

    def affordable(self, budget: BudgetLike | None = None) -> Fraction:
        """What an investigation with this `budget` would cost. Raises if less than that is left."""
        from tracing.registry.investigation import affordable

        with self._store.reading() as log:
            return affordable(log, None if budget is None else parse_budget(budget))

    def verify(self) -> None:
        """Replay the hash chain and hash every stored file. Raise if anything has changed."""
        status.verify(self.path)

    def backup(self, path: PathLike, *, overwrite: bool = False) -> str:
        """Check the registry and write it to one file, as secret as itself. Return its head."""
        from tracing.registry.backups import write_backup

        return write_backup(self._store, Path(path), overwrite)

    def reconcile(
        self, *, keep: str | Iterable[str] = (), spent: BudgetLike | None = None
    ) -> list[str]:
        """End a rollback. Return the releases that give leads only from now on: all but `keep`.

        Keep a release only if the lost history held no evidence, refusal, `trained_on` or demotion
        for it that is not in the log again. `spent` is the budget used before the rollback.
        """
        from tracing.registry.backups import reconcile

        kept = {self.get_release(name).name for name in _texts(keep)}
        amount = None if spent is None else parse_spent(spent)
        return reconcile(self._store, self.releases(), kept, amount)

    def require_outside(self, output: PathLike) -> None:
        """Refuse an output that would land among the registry's own files."""
        self._store.require_outside(output)

    def enroll(self, name: str, public_key: zkcred.PublicKey | None = None) -> None:
        """Add a recipient. It needs a public key only to log in and to sign receipts."""
        self.enroll_many([(name, public_key)])

    def enroll_many(self, entries: Iterable[str | tuple[str, zkcred.PublicKey | None]]) -> None:
        """Add all of the names, or pairs of a name and a public key, or else none of them."""
        enrolment.enroll(self._store, entries)

    def revoke(self, name: str) -> None:
        """Stop new copies and logins. The copies that it has stay traceable."""
        enrolment.revoke(self._store, name)

    def rekey(self, name: str, public_key: zkcred.PublicKey) -> None:
        """Give a recipient a new key, or its first. Its rows and its earlier receipts stay its own.

        Another person needs another name: under this one, it would answer for the earlier copies.
        """
        enrolment.rekey(self._store, name, public_key)

    def recipients(self) -> list[Recipient]:
        with self._store.reading() as log:
            return log.recipients()

    def recipient(self, name: str) -> Recipient:
        with self._store.reading() as log:
            return log.recipient(name)

    def recipient_for(self, public_key: zkcred.PublicKey) -> Recipient | None:
        """Who may log in with this key: nobody, if it is unknown or revoked."""
        with self._store.reading() as log:
            recipient = log.find("public_key", enrolment.key_text(public_key))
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
        parent: ModelLike | None = None,
        strength: float = 1.0,
        scheme: Scheme | None = None,
        plans: Sequence[Plan] | None = None,
        leads_only: bool = False,
        layout: Layout | None = None,
        answers: Sequence[Answers] = (),
    ) -> Release:
        """Store an unmarked base, and commit to how its copies are marked and traced.

        `trained_on` names releases whose copies went into this base; they give leads only from now
        on. `exclude` holds glob patterns of tensors to leave unmarked. `parent` is the public model
        that `state` was fine-tuned from or, if that is a LoRA adapter, applies to. `strength`
        scales the mark. `scheme` replaces the code
        planned for `colluders`, and `plans` replaces the spread carrier altogether. `answers` are
        the base's own to older releases' probes, and show marks that its weights do not.
        """
        name, capacity = clean_name(name), self.choose_capacity(capacity)
        public = None if parent is None else as_model(parent)
        source = state.path if isinstance(state, ModelFile) else None
        if plans is None:
            scheme = scheme or plan_scheme(capacity, colluders)
            plans = [spread_plan(scheme, _texts(exclude), strength, public, source)]
        elif scheme or exclude or strength != 1:
            raise MalformedInput("with `plans`, give the scheme, exclusions and strength in each")
        if public is None and not leads_only:
            ask_for_parent(as_model(state))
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
            parent=public,
        )
        return self.get_release(name)

    def require_unmarked(
        self, state: ModelLike, *, remember: bool = True, besides: str = ""
    ) -> None:
        """Refuse a training run's next base if it carries marks that could still certify anyone.

        Those marks then give leads only. Pass `remember=False` only for a model that is discarded
        on refusal, and that nobody has seen. `besides` names the run's own rounds.
        """
        with self._store.reading() as log:
            doubts, releases = self._store.doubts(log), self._releases_in(log)
        certifying = [
            each for each in releases if doubts.may_certify(each.terms) and each.name != besides
        ]
        screen(self._store, certifying, as_model(state), refusal=_REFUSED_ROUND, remember=remember)

    def demote(self, release: str, recipients: str | Iterable[str] | None = None) -> None:
        """End certificates for good, for a release or for some `recipients`' rows in it."""
        self._demote(release, recipients, closed=False)

    def close(self, release: str, recipients: str | Iterable[str] | None = None) -> None:
        """`demote`, and issue no more such copies."""
        self._demote(release, recipients, closed=True)

    def _demote(self, name: str, recipients: str | Iterable[str] | None, *, closed: bool) -> None:
        release, rows = self.get_release(name), None
        with self._store.writing() as log:
            if recipients is not None:
                rows = [release.row_id(log.recipient(each).slot) for each in _texts(recipients)]
                if not rows:
                    raise MalformedInput("name a recipient, or pass None for the whole release")
            log.append(records.Demoted(release.name, rows, "operator", closed=closed))

    def releases(self) -> list[Release]:
        with self._store.reading() as log:
            return self._releases_in(log)

    def _releases_in(self, log: Log) -> list[Release]:
        recorded = log.all(records.Released)
        for terms in recorded:
            if terms.name not in self._releases or self._releases[terms.name].terms != terms:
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
        return file_receipt(self._store, receipt)

    def probes(
        self, release: str, *, count: int, labels: bool = False, kind: str | None = None
    ) -> Array:
        """Inputs to put to a suspect. They are logged, which fixes their number beforehand."""
        return draw_probes(self._store, self.get_release(release), count, labels, kind)

    def trace(
        self,
        suspect: ModelLike | None = None,
        *,
        answers: Answers | Sequence[Answers] | Transcript = (),
        budget: BudgetLike | None = None,
        parent: ModelLike | None = None,
    ) -> Finding:
        """Charge `budget`, the chance of naming any innocent, and score every release that fits.

        By default that is 1e-6, or less as what is left of the total runs low.
        The same question again returns the stored case, free. `parent` is the public model that a
        base was fine-tuned from; a release that was made with one needs none here.
        """
        from tracing.registry.investigation import investigate, investigate_transcript

        asked = None if budget is None else parse_budget(budget)
        if isinstance(answers, Transcript):
            if suspect is not None or parent is not None:
                raise MalformedInput("a transcript is traced alone, with no suspect or parent")
            release = self.get_release(answers.release)
            return investigate_transcript(self._store, self.releases(), release, answers, asked)
        answers = [answers] if isinstance(answers, Answers) else answers
        if suspect is None and not answers:
            raise MalformedInput("there is nothing to trace; give a model, or answers to probes")
        if suspect is None and parent is not None:
            raise MalformedInput("a parent helps to read weights only; give a suspect too")
        public = None if parent is None else as_model(parent)
        weights = None if suspect is None else suspect_model(suspect)
        path = suspect.path if isinstance(suspect, ModelFile) else None
        return investigate(self._store, self.releases(), weights, path, answers, asked, public)

    def finding(self, case: str) -> Finding:
        with self._store.reading() as log:
            return shown_finding(self._store, log, self._releases_in(log), case)

    def evidence(self, case: str, path: PathLike, *, overwrite: bool = False) -> list[str]:
        """Write what a judge needs to replay a case. The rows that it opens give leads from now on.

        A case that certifies nobody is exported for its leads. Returns the releases that it closed,
        as `closed_by_evidence` foretells them.
        """
        from tracing.registry.disclosure import disclose

        return disclose(self._store, self.releases(), case, Path(path), overwrite)

    def public_evidence(self, case: str, path: PathLike, *, overwrite: bool = False) -> list[str]:
        """Write the secrets that a case read from seals, for anyone to judge, and return whose.

        It holds no weight, secret key or name, and changes nothing in the registry.
        """
        from tracing.registry.seal_secrets import write_public_evidence

        return write_public_evidence(self._store, case, Path(path), overwrite)

    def closed_by_evidence(self, case: str) -> list[str]:
        """The case's releases of format 1, whose evidence must hold the whole key."""
        from tracing.registry.disclosure import releases_to_open

        opened = releases_to_open(self._store, self.releases(), case)
        return [release.name for release in opened if not release.terms.discloses_single_rows]

    def report(self, case: str | Finding) -> str:
        """One self-contained HTML page on a case, or on a finding as `trace` returned it."""
        from tracing.registry.report import render

        if isinstance(case, str):
            return render(self.finding(case), self.status())
        current = self.finding(case.case)
        unread = tuple(line for line in case.cautions if line.startswith(NOT_ALL_READ))
        shown = replace(current, suspect=case.suspect, cautions=current.cautions + unread)
        return render(shown, self.status())


def _texts(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
