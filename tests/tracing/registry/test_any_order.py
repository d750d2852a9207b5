"""Whatever an honest operator does, in any order, only those who leaked are certified."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import tracing
import zkcred
from tests.registries import retrained, seeded_registry, small_model
from tracing import attacks
from tracing.registry.bookmark import FOLDER_VARIABLE

TERMS = {"colluders": 3, "capacity": 10}
NAMES, VERSIONS = st.sampled_from(["alice", "bob", "carol"]), st.sampled_from(["v1", "v2", "v3"])
PICK = st.integers(0, 5)  # counts back from the newest item of a list


@dataclass
class Suspect:
    model: dict
    leakers: set  # people, who are numbers: after a rollback, one name may be another's
    release: str | None = None  # of a fresh copy


def picked(items, number):
    return items[-1 - number % len(items)]


class Operator(RuleBasedStateMachine):
    """It follows the manual, publishes every head, and reuses names and bases freely."""

    def __init__(self):
        super().__init__()
        self.folder, self.numbers = Path(tempfile.mkdtemp()), count()
        self.environment = mock.patch.dict(os.environ, {FOLDER_VARIABLE: str(self.new_path())})
        self.environment.start()
        self.registry = seeded_registry(self.new_path())
        self.people = {}  # by name, as the registry knows them now
        self.copies, self.suspects, self.backups, self.cases = [], [], [], []
        self.doubted, self.same_machine = set(), True

    def teardown(self):
        """Trace everything once more, since a wrong name may need several steps to show."""
        try:
            if self.registry.status().rolled_back:
                self.reconcile()
            self.enrol("bob", keyed=False)  # another person, if the first was forgotten
            for version in self.registry.releases():
                for name in self.people:
                    version.issue(name)
            for suspect in self.suspects:
                self.check(suspect)
        finally:
            self.environment.stop()
            shutil.rmtree(self.folder)

    def new_path(self):
        return self.folder / str(next(self.numbers))

    def check(self, suspect):
        try:
            finding = self.registry.trace(suspect.model)
        except zkcred.UnsupportedModel:  # its release was lost
            return None
        assert {self.people[entry.name] for entry in finding.accused} <= suspect.leakers
        if finding.accused:
            self.cases.append((finding.case, suspect))
        return finding

    @initialize()
    def start(self):
        self.enrol("alice", keyed=False)
        self.release("v1", 0)
        self.back_up()
        self.issue("v1", "alice")
        self.enrol("bob", keyed=False)
        self.issue("v1", "bob")

    @rule(name=NAMES, keyed=st.booleans())
    def enrol(self, name, keyed):
        if name not in self.people:
            self.registry.enroll(name, zkcred.SecretKey.generate().public_key if keyed else None)
            self.people[name] = next(self.numbers)

    @rule(name=NAMES)
    def rekey(self, name):
        if name in self.people:
            self.registry.rekey(name, zkcred.SecretKey.generate().public_key)

    @rule(version=VERSIONS, seed=st.integers(0, 2))
    def release(self, version, seed):
        with suppress(zkcred.MalformedInput):  # the name or the base is taken
            self.registry.release(small_model(seed, width=24), name=version, **TERMS)

    @rule(version=VERSIONS, name=NAMES)
    def issue(self, version, name):
        try:
            release = self.registry.get_release(version)
            copy = release.issue(name)
        except zkcred.MalformedInput:
            return
        self.copies.append(Suspect(copy, {self.people[name]}, version))
        self.suspects.append(self.copies[-1])
        status = self.registry.status()
        [state] = [each for each in status.releases if each.name == version]
        if not (status.rolled_back or state.leads_only_because or name in state.leads_only_for):
            assert name in [entry.name for entry in self.check(self.copies[-1]).accused]

    @rule(first=PICK, second=PICK, version=VERSIONS, declared=st.integers(0, 2))
    def retrain_on_returned_copies(self, first, second, version, declared):
        """The model leaks from the operator once the registry has seen it, or in its copies."""
        returned = [picked(self.copies, first), picked(self.copies, second)]
        known = {release.name: release for release in self.registry.releases()}
        # The manual's way back from a lost release is to make it again, before its copies are used.
        sources = [known.get(each.release) for each in returned]
        if version in known or not all(
            source and source.carrier("spread").read(each.model).coverage.fit > 0.9
            for source, each in zip(sources, returned, strict=True)
        ):
            return
        model = retrained(attacks.average([each.model for each in returned]), next(self.numbers))
        trained_on = [each.release for each in returned[:declared]]
        try:
            self.registry.release(model, name=version, trained_on=trained_on, **TERMS)
        except zkcred.UnsupportedModel:
            pass
        except zkcred.MalformedInput:  # the name of a lost release, so the model was not looked at
            return
        self.doubted.update(known)
        self.suspects += [Suspect(model, set()), Suspect(retrained(model), set())]

    @rule(first=PICK, second=PICK)
    def collude(self, first, second):
        pair = picked(self.copies, first), picked(self.copies, second)
        pooled = dict(attacks.average([each.model for each in pair]))
        self.suspects.append(Suspect(pooled, pair[0].leakers | pair[1].leakers))

    @rule(number=PICK)
    def trace(self, number):
        self.check(picked(self.suspects, number))

    @precondition(lambda self: self.cases)
    @rule(number=PICK)
    def give_evidence(self, number):
        """Its holder then forges the copies whose rows it opened."""
        (case, suspect), path = picked(self.cases, number), self.new_path()
        try:
            self.registry.evidence(case, path)
        except zkcred.MalformedInput:  # the case was lost or withdrawn
            return
        ruling = tracing.judge(path, suspect.model, head=self.registry.head())
        assert {self.people[entry.name] for entry in ruling.accused} <= suspect.leakers
        for entry in ruling.accused:
            release = self.registry.get_release(entry.release)
            forged = release.mark(self.registry.recipient(entry.name).slot)[0]
            self.suspects.append(Suspect(retrained(forged, next(self.numbers)), set()))
            self.doubted.add(entry.release)

    @rule()
    def back_up(self):
        path, folder = self.new_path(), shutil.copytree(self.registry.path, self.new_path())
        self.registry.backup(path)
        self.backups.append((path, folder, dict(self.people)))

    @rule(number=PICK, how=st.sampled_from(["copy back", "restore", "restore elsewhere"]))
    def go_back(self, number, how):
        path, folder, people = picked(self.backups, number)
        if how == "copy back" and self.same_machine:
            self.registry = tracing.Registry.open(shutil.copytree(folder, self.new_path()))
        else:
            head = self.registry.head()
            if how == "restore elsewhere":
                os.environ[FOLDER_VARIABLE], self.same_machine = str(self.new_path()), False
            self.registry = tracing.Registry.restore(path, self.new_path(), head=head)
        self.people = dict(people)

    @precondition(lambda self: self.registry.status().rolled_back)
    @rule()
    def reconcile(self):
        """On the same machine it keeps everything, and relies on what the registry remembers."""
        releases = {release.name for release in self.registry.releases()}
        keep = releases if self.same_machine else releases - self.doubted
        self.registry.reconcile(keep=keep, spent="5e-4")


TestOperator = Operator.TestCase
TestOperator.settings = settings(max_examples=15, stateful_step_count=20)
