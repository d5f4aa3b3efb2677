"""The report in a real browser."""

import os

import pytest

from tests.cli.browser import PROGRAM, Browser
from tests.cli.sweeps import made_up
from tests.cli.test_commands import run
from tests.conftest import slow

pytestmark = pytest.mark.skipif(PROGRAM is None and not os.environ.get("CI"), reason="there is no chromium on the PATH")
SHOWN = "#trials tbody tr:not([hidden])"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    assert PROGRAM, "CI must have chromium on the PATH"
    made = Browser(tmp_path_factory.mktemp("profile"))
    yield made
    made.close()


@pytest.fixture(scope="module", params=[12, *slow(500)])
def page(request, tmp_path_factory):
    root = made_up(tmp_path_factory.mktemp("sweep"), request.param)
    run("report", root, "-o", root / "page.html")
    return root / "page.html"


def trials(page):
    return len(list(page.parent.glob("t_*")))


@pytest.mark.parametrize("width", [1100, 390])
def test_pointing_at_a_row_or_a_curve_names_the_trial_and_lights_up_both(browser, page, width):
    browser.open(page, width)
    for selector in ('tr[data-trial="9"] td', 'g[data-trial="0"] path.reach'):
        browser.point(selector)
        (place,) = browser.each("tr.lit", "one.dataset.trial")
        assert f'"{place}"' in selector
        assert browser.each("path.lit", "one.getAttribute('d')") == browser.each(
            f'g[data-trial="{place}"] path.reach', "one.getAttribute('d')"
        )
        assert f"{browser.each('tr.lit [data-label=trial]')[0]}: " in browser.each("#tip")[0]
    browser.point("h1")
    assert browser.each(".lit, #tip:not([hidden])") == []
    assert [one["request"]["url"] for one in browser.said("Network.requestWillBeSent")] == [page.as_uri()]
    assert not browser.said("Runtime.exceptionThrown") and not browser.said("Log.entryAdded")


def test_the_leaderboard_sorts_by_value_and_filters(browser, page):
    browser.open(page)
    column = browser.each("#trials th").index("lr") + 1
    for descending in (False, True):
        browser.point(f"#trials th:nth-child({column}) button", click=True)
        rates = list(map(float, browser.each(f"{SHOWN} [data-label=lr]")))
        assert len(rates) == trials(page) and rates == sorted(rates, reverse=descending)
    browser.point("input", click=True)
    browser.call("Input.insertText", text="sgd seed=1")
    assert browser.each(f"{SHOWN} [data-label=optimizer]") == ["sgd"] * (trials(page) // 4)
    assert len(browser.each("g[data-trial]:not(.filtered)", "1")) == 2 * (trials(page) // 4)


@pytest.mark.parametrize("medium", ["screen", "print"])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(browser, page, medium):
    browser.open(page, width=390 if medium == "screen" else 780)
    browser.call("Emulation.setEmulatedMedia", media=medium)
    browser.each("details", "one.open = true")
    assert not any(browser.each("html, .scroll, td, pre", "one.scrollWidth > one.clientWidth"))
    assert not any(browser.each("svg, td", "one.getBoundingClientRect().right > innerWidth"))
    assert medium == "screen" or not any(browser.each(".scroll", "one.scrollHeight > one.clientHeight"))


def test_without_its_script_the_page_names_each_curve_and_checkpoint_and_text_stays_text(browser, page):
    browser.open(page, script=False)
    assert len(set(browser.each("g[data-trial] > title"))) == trials(page)
    assert sum(map(os.path.isdir, browser.each("#trials code"))) == trials(page)
    assert browser.each("input, button") == [] and len(browser.each("script", "1")) == 1
    assert all(text.startswith("<script>x</script>") and "\nstep" in text for text in browser.each(".pair pre"))
    assert {"The winner passed", "At step 1 failed"} <= set(browser.each(".pair span"))
    assert not any(
        "." in text for text in browser.each(".grid svg", "one.querySelector('[id^=matplotlib]').textContent")[:2]
    )
