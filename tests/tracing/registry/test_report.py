from html.parser import HTMLParser

import pytest

from tests.registries import seeded_registry, small_model
from tracing import attacks

HOSTILE = '<script>alert(1)</script> & {{ 7*7 }} "x"'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += " ".join(["", *data.split()])


@pytest.fixture
def office(tmp_path):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many([HOSTILE, "bob", "innocent-ingrid"])
    release = registry.release(small_model(), name="<b>v1</b>")
    return registry, [release.issue(each.name) for each in registry.recipients()]


def page_on(registry, suspect):
    return Page(registry.report(registry.trace(suspect).case))


def test_names_stay_text_and_the_page_loads_nothing(office):
    registry, copies = office
    page = page_on(registry, attacks.average(copies[:2]))
    assert HOSTILE in page.text
    assert "<b>v1</b>" in page.text
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_only_named_recipients_are_plotted(office):
    registry, copies = office
    page = page_on(registry, attacks.average(copies[:2]))
    assert (page.tags.count("circle"), page.tags.count("polygon")) == (2, 1)
    assert "at most 1 in 1,000,000." in page.text
    assert "ingrid" not in page.text


def test_a_negative_page_shows_the_threshold_and_what_was_read(office):
    registry, _ = office
    page = page_on(registry, attacks.noisy(small_model(), 0.1))
    assert "circle" not in page.tags
    for words in (
        "Threshold, 6.",
        "165,888 of 165,888 weights",
        "does not show that nobody leaked",
    ):
        assert words in page.text
    assert "no score to show" in page_on(registry, small_model()).text


def test_a_lead_is_never_given_a_bound(office, tmp_path):
    registry, copies = office
    registry.evidence(registry.trace(copies[0]).case, tmp_path / "evidence")
    page = page_on(registry, attacks.quantised(copies[0], 8))
    assert "Not certified: the evidence of case" in page.text
    assert "at most" not in page.text
