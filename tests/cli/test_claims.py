"""Verdicts hold after the choice of the winner, and the expected score is near the truth."""

import re
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import raytrack
from benchmarks import claims
from raytrack import pass_at_k, score_rollouts
from raytrack.engine.events import Revalidated
from raytrack.passk.luck import rollout_noise
from raytrack.results.leaderboard import leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import outcomes
from raytrack.store.folder import Folder
from raytrack.store.settings import store_round
from tests.cli.test_commands import run
from tests.conftest import slow
from tests.store.faults import Faulty
from tests.store.sweeps import Loop, by, describe, local, write_overview

KEEP = by("val/pass_k", per_trial=1)


def page_of(root):
    run("report", root, "-o", root / "page.html")
    body = (root / "page.html").read_text().partition("<body>")[2].partition("<script>")[0]
    return " ".join(re.sub(r"<svg.*?</svg>|<.*?>", " ", body, flags=re.DOTALL).split())


def train(root, name, validations, retention=KEEP, save=True):
    loop = Loop(local(root / name), retention, config={"lr": name}).start()
    for metrics in validations:
        loop.report(metrics, save=save)
    loop.finish()
    describe(root, retention)


def solving(solved, rollouts=2):
    """A model that always solves the first so many of 200 prompts, and never the others."""
    passed = np.repeat(np.arange(200)[:, None] < solved, rollouts, 1)
    return {"val": score_rollouts(passed, keep_outcomes=True)}


def noisy(count, rollouts=8, k=4, **options):
    """Validations of one model, whose true pass@1 is 0.25."""
    rng = np.random.default_rng(count)
    return [{"val": score_rollouts(rng.random((200, rollouts)) < 0.25, k=k, **options)} for _ in range(count)]


@pytest.mark.parametrize("name", ["no model changes", *slow(*list(claims.NO_GAIN)[1:])])
def test_where_no_model_gains_a_gain_is_rarely_claimed_and_the_expected_score_is_right(name):
    rates = claims.measure(claims.NO_GAIN[name], 40)
    assert rates.gain_claimed <= 0.075 and rates.wrongly_beaten <= 0.075
    assert abs(rates.bias) < 1 < rates.plain_bias


@pytest.mark.parametrize("name", ["one trial, gradually", *slow("one trial, at once", "all trials, gradually")])
def test_a_gain_of_8_points_is_found(name):
    rates = claims.measure(claims.GAINS[name], 40)
    assert rates.gain_claimed >= 0.85 and abs(rates.bias) < 1


@pytest.mark.parametrize("options", [{"save_every": 2}, {"halving": True}])
def test_the_benchmark_judges_a_sweep_as_the_report_does(tmp_path, options):
    setting = replace(claims.GAINS["one trial, gradually"], trials=9, validations=6, **options)
    claims.check_against_storage(claims.draw(setting, np.random.default_rng(0)), tmp_path)


@pytest.mark.parametrize(("n", "k"), [(8, 4), (8, 8), (2, 2), (4, 1), (64, 8)])
def test_the_noise_of_a_score_is_known_even_from_k_rollouts(n, k):
    rng = np.random.default_rng(0)
    chances = rng.beta(0.4, 0.6, 2000)
    passes = rng.binomial(n, chances, (300, 2000))
    true_noise = pass_at_k(n, np.arange(n + 1), k)[passes].mean(1).std()
    assert rollout_noise(np.full(2000, n), passes[0], k) == pytest.approx(true_noise, rel=0.2)


@pytest.fixture(scope="module")
def lucky(tmp_path_factory):
    """No model changes, and yet the plain paired test finds that the winner gained."""
    rng = np.random.default_rng(0)
    while True:
        sweep = claims.draw(claims.Setting(trials=6, validations=10), rng)
        found = claims.claims_of(sweep)
        if found.plainly_gained:
            return claims.store(sweep, tmp_path_factory.mktemp("lucky")), sweep.truth(found.winner)


def test_a_lucky_winner_is_no_gain_and_every_output_expects_less_of_it(lucky):
    root, truth = lucky
    status = run("status", root, "--json")
    expected = status["expected"]
    assert abs(expected["score"] - truth) < 0.02 < status["trials"][0]["best"]["score"] - truth
    assert expected["low"] < truth < expected["high"] and expected["among"] == 60
    assert all(trial["tied"] for trial in status["trials"][1:])
    page = page_of(root)
    assert "These prompts show no gain at k=1 or at k=8." in page and "a tie" in page
    for text in (page, run("status", root)):
        assert f"Expect {expected['score']:.3f}" in text
    assert run("status", root, "--json")["expected"] == expected and page_of(root) == page


def test_the_expected_score_costs_no_request_on_a_bucket(lucky):
    root, _ = lucky
    write_overview(root, StoredSweep(local(root)).objectives)
    disk = Faulty(root.parent)
    board = leaderboard(StoredSweep.for_leaderboard(Folder(disk.filesystem, root.name), None))
    assert len(disk.operations) == 5
    assert board.expected == leaderboard(StoredSweep(local(root))).expected


@pytest.mark.parametrize(("validations", "tied"), [(1, False), (30, True)])
def test_a_lead_that_is_clear_by_itself_is_a_tie_if_it_is_the_best_of_many(tmp_path, validations, tied):
    root = tmp_path / "sweep"
    train(root, "a", [solving(100) for _ in range(validations - 1)] + [solving(106)])
    train(root, "b", [solving(100)])
    compared = run("compare", root, "--json")
    assert (compared["tied"], compared["choices"]) == (tied, validations)
    assert run("compare", root, "b", "a", "--json")["low"] == pytest.approx(-compared["high"])
    assert run("status", root, "--json")["trials"][1]["tied"] == tied
    assert ("The winner is better." in page_of(root)) != tied

    train(tmp_path / "other", "c", [solving(100)])
    best, other = (raytrack.load(tmp_path / name).best("val/pass_k") for name in ("sweep", "other"))
    assert raytrack.compare(best, other).tied == raytrack.compare(other, best).tied == tied


def test_validations_that_had_no_hope_of_winning_cost_no_power(tmp_path):
    train(tmp_path, "a", [solving(10) for _ in range(29)] + [solving(106)])
    train(tmp_path, "b", [solving(100)])
    assert "the first is better" in run("compare", tmp_path)


def test_neighbours_that_scored_higher_and_were_not_saved_do_not_speak_for_the_winner(tmp_path):
    loop = Loop(local(tmp_path / "a"), KEEP).start()
    for solved in (100, 150, 150, 150):
        loop.report(solving(solved), save=False)
    loop.report(solving(102)).finish()
    describe(tmp_path, KEEP)
    assert "These prompts show no gain" in page_of(tmp_path)


def test_without_outcomes_a_score_just_outside_the_leaders_interval_is_a_tie(tmp_path):
    for name, score in (("a", 0.6), ("b", 0.54), ("c", 0.4)):
        train(tmp_path, name, [{"val": {"pass_k": score, "pass_k_low": score - 0.05, "pass_k_high": score + 0.05}}])
    assert [trial["tied"] for trial in run("status", tmp_path, "--json")["trials"]] == [False, True, False]


@pytest.mark.parametrize(
    ("metric", "options", "truth"),
    [
        ("val/pass_k", {}, 1 - 0.75**4),
        ("val/accuracy", {"k": 8}, 0.25),
        ("val/pass@1", {"keep_outcomes": True}, 0.25),
        ("val/pass_k", {"rollouts": 4, "keep_outcomes": True}, 1 - 0.75**4),
        ("val/pass_k", {"rollouts": 1, "k": 1, "keep_outcomes": True}, 0.25),
    ],
)
@pytest.mark.parametrize(("mode", "save"), [("max", True), ("min", False)])
def test_the_luck_is_taken_out_wherever_the_noise_shows(tmp_path, metric, options, truth, mode, save):
    train(tmp_path, "a", noisy(30, **options), by(metric, mode, per_trial=1), save)
    board = leaderboard(StoredSweep(local(tmp_path)))
    assert abs(board.expected.score - truth) < abs(board.leader.best.score - truth)
    assert abs(board.expected.score - board.leader.best.score) > 0.01


def test_where_nothing_shows_the_noise_nothing_is_claimed(tmp_path):
    train(tmp_path / "few", "a", noisy(3, rollouts=4))
    assert run("status", tmp_path / "few", "--json")["expected"] is None
    for name, loss in (("a", 0.1), ("b", 0.9)):
        train(tmp_path / "loss", name, [{"loss": 1}, {"loss": loss}], by("loss", "min"))
    page = page_of(tmp_path / "loss")
    assert "is overstated" in page and "Whether the two differ is unknown" in page and "Expect" not in page


def test_one_validation_was_not_chosen_and_shows_no_gain(tmp_path):
    train(tmp_path, "a", noisy(1, keep_outcomes=True))
    board = leaderboard(StoredSweep(local(tmp_path)))
    assert board.expected.score == pytest.approx(board.leader.best.score)
    page = page_of(tmp_path)
    assert "the first validation of its trial" in page and "luck" not in page and "keep_outcomes" not in page


@pytest.mark.parametrize("prompts", [1, 2, 3])
def test_a_few_prompts_show_nothing(tmp_path, prompts):
    def validation(passed):
        return {"val": score_rollouts(np.full((prompts, 4), passed), keep_outcomes=True)}

    train(tmp_path, "a", [validation(False), validation(True), validation(True)])
    train(tmp_path, "b", [validation(False)])
    page = page_of(tmp_path)
    assert "show no gain" in page and "a tie" in page


@pytest.mark.parametrize(("solved", "verdict"), [(101, "show no gain at k=1."), (160, "Training raised pass@1.")])
def test_one_rollout_of_each_prompt_speaks_of_a_gain_only_if_there_is_one(tmp_path, solved, verdict):
    train(tmp_path, "a", [solving(100, rollouts=1), solving(solved, rollouts=1)])
    assert verdict in page_of(tmp_path)


def test_the_best_of_many_finalists_had_luck_too(tmp_path):
    finalists = []
    tables = []
    for number, metrics in enumerate(sorted(noisy(12, keep_outcomes=True), key=lambda row: -row["val"]["pass_k"])):
        scores = metrics["val"]
        fresh = scores["outcomes"]
        interval = (scores["pass_k"], scores["pass_k_low"], scores["pass_k_high"])
        train(tmp_path, f"t{number}", [solving(100 + number)])
        finalists.append(
            Revalidated(0, "val/pass_k", f"t{number}", 1, time.time() + 99, number, *interval, 8, False, k=4)
        )
        tables.append(outcomes.of(f"t{number}", 1, np.arange(200), fresh.n, fresh.passes))
    store_round(local(tmp_path), finalists, outcomes.join(tables))
    expected = run("status", tmp_path, "--json")["expected"]
    assert expected["among"] == 12 and expected["score"] < finalists[0].score - 0.005
    assert page_of(tmp_path).count("tied with the winner") == 11
    assert run("compare", tmp_path, "t0", "t11", "--metric", "revalidate", "--json")["choices"] > 11


def test_a_score_after_the_model_diverged_is_not_its_trials_best(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store/fixtures/format4", tmp_path / "sweep")
    peaks = {trial["trial_id"]: trial["peak"] for trial in run("status", tmp_path / "sweep", "--json")["trials"]}
    assert peaks["diverged"]["score"] == 0.5
