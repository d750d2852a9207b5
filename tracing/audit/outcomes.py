"""What an audit found. Its key and rows were thrown away, so nothing here is a secret."""

import msgspec


class Outcome(msgspec.Struct, frozen=True):
    """One attack, tried once. Scores are in an innocent's standard deviations."""

    attack: str
    colluders: int
    named: int  # colluders who were certified
    innocents_named: int
    weakest: float  # this and the next are colluders' scores, each by its best carrier and decoder
    strongest: float
    threshold: float | None  # None if too little was read for any row to pass
    fit: float  # how well what was read agrees with the base, from 0 to 1


class StrengthTrial(msgspec.Struct, frozen=True):
    """What the mark would cost and buy at `factor` times its strength."""

    factor: float
    change: float  # as in `Audit`
    outcome: Outcome


class Audit(msgspec.Struct, frozen=True):
    capacity: int
    budget: str
    rows_scored: int
    carriers: tuple[str, ...]
    not_audited: tuple[str, ...]  # carriers that can be marked or read only by running the model
    change: float  # a copy's distance from the base, over the size of the tensors that differ
    outcomes: tuple[Outcome, ...]
    strengths: tuple[StrengthTrial, ...] = ()

    def summary(self) -> str:
        """The result in plain sentences."""
        missed = [outcome.attack for outcome in self.outcomes if not outcome.named]
        sentences = [
            f"A copy differs from the base by {self.change:.2%} of the marked tensors' RMS.",
            f"{len(self.outcomes) - len(missed)} of {len(self.outcomes)} leaks were traced.",
        ]
        if missed:
            sentences.append(f"Not traced: {', '.join(missed)}.")
        if self.not_audited:
            kinds = ", ".join(self.not_audited)
            sentences.append(f"Not audited, as the model would have to run: {kinds}.")
        return " ".join(sentences)
