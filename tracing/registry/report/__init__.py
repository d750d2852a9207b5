"""One self-contained HTML page on a case, for a reader who is no statistician."""

from decimal import Decimal
from fractions import Fraction

import jinja2

from tracing.records.finding import Finding, Verdict
from tracing.registry.report.chart import chart
from tracing.registry.status import Status

_HEADLINES = {
    Verdict.ATTRIBUTE: "Traced, with a certificate",
    Verdict.TAMPER: "Tampering, with a certificate",
    Verdict.LEAD: "A lead, without a certificate",
    Verdict.NO_EVIDENCE: "No certified evidence",
}


def render(finding: Finding, status: Status) -> str:
    """A finding holds no secret and no score below the threshold, so neither can the page."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"odds": _odds, "count": "{:,}".format, "percent": "{:.1%}".format}
    return pages.get_template("report.html").render(
        finding=finding,
        status=status,
        headline=_HEADLINES[finding.verdict],
        time=next(case.time for case in status.cases if case.case == finding.case),
        chart=chart(finding),
        used=float(Fraction(status.spent) / Fraction(status.total_budget)),
    )


def _odds(chance: str) -> str:
    """Write 1e-6 as "1 in 1,000,000", rounded so that the chance is never understated."""
    against = 1 / Decimal(chance)
    if against < 10:
        return f"{Decimal(chance):%}"
    if against < 10**13:
        return f"1 in {int(against):,}"
    return "1 in 10" + str(against.adjusted()).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
