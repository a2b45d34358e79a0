"""The manual agrees with the code, and its links lead somewhere."""

import re

import pytest
import settings_reference
from explain_outputs import renewed
from manual_pages import FENCED, PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target for target in targets if not re.match("https?://", target)]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_and_anchors(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {*others} <= {ROOT / link.partition("#")[0] for link in links(readme)}


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.render(), "run `make docs`"


@each_page
def test_what_explain_is_shown_to_print(page):
    assert page.read_text() == renewed(page.read_text()), "run `make docs`"


def test_an_output_that_is_out_of_date_is_noticed():
    command = "backstory explain --env StatelessCartPole --num-envs 3 --rollout-len 7"
    page = renewed(f"```sh\n{command}\n```\n\n```text\nTHE CYCLE\n  5 steps\n```\n")
    assert "= 21 steps" in page and "5 steps" not in page and "COUNTERS" not in page
