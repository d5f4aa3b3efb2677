"""The report in a real browser."""

import io
import os
import re
import time

import pytest
from matplotlib.image import imread

from raytrack import score_rollouts, session
from raytrack.engine.events import Decided, Failed, Started, StateChanged
from tests.cli.browser import PROGRAM, Browser
from tests.cli.sweeps import made_up
from tests.cli.test_commands import run
from tests.conftest import slow
from tests.store.sweeps import Loop, by, describe, local

pytestmark = pytest.mark.skipif(PROGRAM is None and not os.environ.get("CI"), reason="there is no chromium on the PATH")
SHOWN = "#trials tbody tr:not([hidden])"
KEEP = by("val/pass_k", per_trial=1)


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


@pytest.mark.parametrize(("medium", "width"), [("screen", 390), ("screen", 320), ("print", 780)])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(browser, page, medium, width):
    browser.open(page, width)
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


def scored(passes, **options):
    return {"val": score_rollouts([[1] * passes + [0] * (40 - passes)] * 2, k=1, **options)}


def report_of(root):
    run("report", root, "-o", root / "page.html")
    return root / "page.html"


def text_of(browser, selector="body"):
    return " ".join(" ".join(browser.each(selector, "one.innerText")).split())


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    """Thirty trials, best first. From t20 on they were stopped, and from t25 on after one validation."""
    root = tmp_path_factory.mktemp("assorted")
    for number in range(30):
        config = {
            "lr": [0.00123456789, 0.001, 0.0014][number % 3],
            "optimizer": {"name": ["adam", "adamw"][number % 2]},
            "targets": [["q_proj", "v_proj"], ["q_proj"]][number // 15],
            "prompt": f"Think, then answer in at most {number // 5} words, and with no code at all",
            "steps": 300,
        }
        loop = Loop(local(root / f"t{number:02d}"), KEEP, config=config).start()
        if number < 25:
            loop.report({**scored(1), "train": {"reward": 0.1}}, save=False)
        loop.report({**scored(35 - number), "train": {"reward": 1 / (number + 1)}})
        if number >= 20:
            loop.record(Decided("stop", "rung", "it ranks last"))
        else:
            loop.record(Decided("stop", "max_t", "reached max_t=300"))
        loop.finish()
    describe(root, KEEP)
    return report_of(root)


def found_by(browser, query):
    browser.fill("input", query)
    return [int(place) for place in browser.each(SHOWN, "one.dataset.trial")]


def test_the_filter_finds_a_number_however_it_is_written_and_a_trial_by_its_state(browser, assorted):
    browser.open(assorted)
    for query in ("lr=0.001 finished", "lr=1e-3", "LR = 0.0010,", "1e-3", "lr=.001 steps=300"):
        assert found_by(browser, query) == list(range(1, 30, 3)), query
    assert found_by(browser, "lr=0.00123456789") == found_by(browser, "lr=0.001235") == list(range(0, 30, 3))
    assert found_by(browser, "name=adam stopped") == [20, 22, 24, 26, 28]
    assert found_by(browser, "max_t=300") == list(range(20))
    assert found_by(browser, "lr=0.002") == found_by(browser, "running") == []
    assert text_of(browser, "[role=status]") == "0 of 30 trials"


def test_the_filter_takes_its_own_example_and_any_config_that_the_page_shows(browser, assorted):
    browser.open(assorted)
    (example,) = browser.each("input", "one.placeholder.split('as in: ')[1]")
    assert found_by(browser, example)[0] == 0
    (config,) = [text for text in browser.each("dd") if "steps=300" in text]
    for pasted in (text_of(browser, ".answer h2"), config, browser.each(".legend li")[0]):
        assert found_by(browser, pasted) == [0], pasted
    assert found_by(browser, browser.each("#trials tbody tr", "one.dataset.name")[7]) == [7]


def lit(browser):
    """The places of the rows that are lit, and how many curves are."""
    return browser.each("tr.lit", "+one.dataset.trial"), len(browser.each("path.lit", "1"))


def test_a_tapped_row_stays_lit_while_a_finger_scrolls_to_the_charts(browser, assorted):
    browser.open(assorted, width=390)
    browser.tap('tr[data-trial="2"] td')
    browser.swipe_down("h2:has(+ p + input)")
    browser.swipe_down('.legend li[data-trial="0"]')
    assert lit(browser) == ([2], 2)


def test_a_click_keeps_a_trial_lit_until_it_is_clicked_again(browser, assorted):
    browser.open(assorted)
    for expected in (([9], 2), ([], 0)):
        browser.point('tr[data-trial="9"] td', click=True)
        browser.point('tr[data-trial="3"] td')
        browser.point("h1")
        assert lit(browser) == expected


def test_a_row_that_the_keyboard_reaches_stays_lit_until_escape(browser, assorted):
    browser.open(assorted)
    browser.value("document.querySelector('#trials th:last-child button').focus()")
    browser.press("Tab")
    browser.point("h1")
    assert lit(browser) == ([0], 2)
    browser.press("Escape")
    assert lit(browser) == ([], 0)


@pytest.mark.parametrize("action", ["filter", "sort", "back"])
def test_after_a_chart_has_scrolled_the_table_it_shows_the_top_match_again(browser, assorted, action):
    browser.open(assorted, height=400)
    found_by(browser, "finished name=adam")
    browser.point('g[data-trial="24"] path.reach')
    assert browser.each(".scroll", "one.scrollTop")[0] > 0
    if action == "filter":
        found_by(browser, "name=adam")
    elif action == "sort":
        browser.value("document.querySelector('#trials th button').click()")
    else:
        browser.leave_and_go_back()
    assert browser.each(".scroll", "one.scrollTop")[0] == 0
    assert browser.each("input", "one.value")[0].endswith("name=adam")
    assert browser.each(SHOWN, "+one.dataset.trial") == list(range(0, 30, 2))


def dark_pixels(browser, selector):
    """Count the nearly black pixels around the end of a curve."""
    x, y = map(round, browser.bring_into_view(selector))
    around = imread(io.BytesIO(browser.picture()))[y - 6 : y + 6, x - 6 : x + 6, :3]
    return int((around.max(-1) < 0.3).sum())


def test_a_trial_with_one_validation_stands_out_when_it_is_pointed_at(browser, assorted):
    browser.open(assorted)
    curve = 'g[data-trial="27"] path.reach'
    assert dark_pixels(browser, curve) == 0
    browser.point(curve)
    assert lit(browser) == ([27], 2) and dark_pixels(browser, curve) > 50


def test_the_one_trial_that_a_filter_leaves_stands_out_alone(browser, assorted):
    browser.open(assorted)
    assert found_by(browser, "t22") == [22]
    assert dark_pixels(browser, 'g[data-trial="22"] path.reach') > 10
    drawn = "one.getBoundingClientRect().width > 0 && (one.dataset.trial ?? one.dataset.marks)"
    assert set(browser.each("g[data-trial], g[data-marks]", drawn)) == {"22", False}


def test_long_settings_do_not_widen_a_small_phones_page(browser, assorted):
    browser.open(assorted, width=320)
    browser.each("details", "one.open = true")
    browser.point('tr[data-trial="0"] td')
    assert not any(browser.each("html, .scroll", "one.scrollWidth > one.clientWidth"))


@pytest.mark.parametrize("finished", [True, False])
def test_where_every_trial_failed_the_page_says_so_and_gives_no_other_advice(browser, tmp_path, finished):
    for name in "ab":
        loop = Loop(local(tmp_path / name), KEEP).start()
        loop.record(Failed("MemoryError: 2 GiB", time.time(), "Traceback"))
        loop.engine.set_state(name, "failed", time.time() + 60)
        loop.driver.writer.drain()
    describe(tmp_path, KEEP, finished=finished)
    browser.open(report_of(tmp_path), width=320)
    assert text_of(browser, ".answer").startswith("No winner Every trial failed, so all the time was lost")
    assert text_of(browser, ".failed") == "MemoryError: 2 GiB"
    assert not re.search("yet|Timer|timings|keep_outcomes|crashes cost", text_of(browser))
    assert not any(browser.each("html", "one.scrollWidth > one.clientWidth"))
    assert not browser.said("Runtime.exceptionThrown")


def test_a_winner_that_crashed_and_finished_is_said_to_have_recovered(browser, tmp_path):
    loop = Loop(local(tmp_path / "a"), KEEP).start().report(scored(10))
    loop.record(Failed("The actor died unexpectedly.", time.time(), "Traceback"))
    loop.record(StateChanged("queued", time.time()))
    loop.record(Started(1, {}, time.time()))
    loop.report(scored(20)).finish()
    describe(tmp_path, KEEP)
    browser.open(report_of(tmp_path))
    assert "It recovered from 1 interruption, and finished." in text_of(browser, ".answer")
    assert "The actor died" in text_of(browser) and "fail" not in text_of(browser)
    assert browser.each(".failed") == []


@pytest.mark.parametrize("cause", ["user", "diverged"])
def test_a_winner_that_was_cut_short_has_not_recovered(browser, tmp_path, cause):
    loop = Loop(local(tmp_path / "a"), KEEP).start().report(scored(10))
    loop.record(Failed("The actor died unexpectedly.", time.time(), "Traceback"))
    loop.record(StateChanged("queued", time.time()))
    loop.record(Started(1, {}, time.time()))
    loop.record(Decided("stop", cause, "a reason", time=time.time()))
    loop.finish()
    describe(tmp_path, KEEP)
    browser.open(report_of(tmp_path))
    assert "recovered" not in text_of(browser)
    assert ("It diverged after this validation" in text_of(browser, ".answer")) == (cause == "diverged")


def test_outcomes_without_texts_bring_a_hint_of_completions(browser, tmp_path):
    loop = Loop(local(tmp_path / "a"), KEEP).start()
    loop.report(scored(0, keep_outcomes=True)).report(scored(30, keep_outcomes=True)).finish()
    describe(tmp_path, KEEP)
    browser.open(report_of(tmp_path))
    assert "prompt_ids= and completions=" in text_of(browser)


def test_the_demos_report_shows_prompts_and_answers_without_a_click(browser, tmp_path):
    pytest.importorskip("torch")
    from raytrack.cli.demo import grpo
    from raytrack.cli.demo.model import Policy, pretrained

    loop = Loop(local(tmp_path / "a"), KEEP).start()
    for policy in (Policy(), pretrained()):
        validation = session.report({"val": grpo.validate(policy, 8)})
        loop.report(validation)
    loop.finish()
    describe(tmp_path, KEEP)
    browser.open(report_of(tmp_path))
    assert re.search(r"Sort( \d){6} At step 1 failed( \d){6} The winner passed( \d){6}", text_of(browser))
