"""Replay a case that certifies nobody. The judge confirms each lead's score, and no bound."""

from msgspec.structs import replace

from tracing import records
from tracing.budget import parse_budget
from tracing.certificates.thresholds import candidate_threshold
from tracing.decoders.tables import moments
from tracing.judgement import checker
from tracing.judgement.opened_release import OpenedRelease, open_release
from tracing.judgement.rereading import Rereader, trial_of
from tracing.judgement.witnessed_log import require
from tracing.records.finding import Finding, Lead, Reading
from tracing.records.readouts import CarrierReadout

_NO_BOUND = (
    "That no innocent is named: a lead has no bound on that chance, and the operator gave its "
    "reason."
)


def replay_leads(reader: Rereader, finding: Finding) -> tuple[tuple[Lead, ...], list[str]]:
    """The leads with the judge's own scores, and what it could not check of them."""
    log, moment, gaps = reader.log, reader.moment, [_NO_BOUND]
    notes = [each for each in log.all(records.CaseNotes) if each.case == finding.case]
    leads = [*finding.leads, *(lead for each in notes for lead in each.leads)]
    issued = {(each.release, each.name) for each in log.all(records.Issued, moment)}
    replayed: dict[Lead, Lead] = {}
    for reading in finding.readings:
        own = [e for e in leads if e.source == reading.source and (e.release, e.name) in issued]
        if not own:
            continue
        opened = open_release(reader.evidence, log, log.release(reading.release, moment), moment)
        read = reader.read(opened.release, reading)
        replayed |= {lead: _rescored(lead, opened, read, reading, finding.budget) for lead in own}
        if reading.carrier == "rounds":
            gaps.append("That the later bases of the run, which the evidence holds, are its own.")
    require(replayed, "the evidence holds no lead that can be replayed")
    if len(replayed) < len(leads):
        gaps.append("The case's leads to recipients of whom the log shows no copy.")
    return tuple(replayed[lead] for lead in leads if lead in replayed), gaps


def _rescored(
    lead: Lead, opened: OpenedRelease, read: CarrierReadout, reading: Reading, budget: str
) -> Lead:
    require(lead.name in opened.holders, f"the evidence does not open the row of {lead.name!r}")
    table, factor = trial_of(lead, opened, read, reading)
    row, level = read.code.row(opened.holders[lead.name].slot), parse_budget(budget) / factor
    mean, deviation = moments(table, read.code.biases)
    score = (int(table[row == 1].sum(dtype=int)) - mean) / (deviation or 1)
    # The second is ZK-Trace's rule, whose leads are those that pass it without a certificate.
    require(
        checker.row_tail(table, read.code.biases, row) <= level
        or score >= candidate_threshold(float(level)),
        f"the row of {lead.name!r} does not score high enough for a lead",
    )
    return replace(lead, score=round(score, 2))
