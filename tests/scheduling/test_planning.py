import itertools
import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from ray import tune
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders

import raytrack
from raytrack.policy.plan import late_schedule
from raytrack.scheduling import surrogate
from raytrack.scheduling.budget import spend
from raytrack.scheduling.ladder import Ladder
from raytrack.scheduling.pausing import Situation, at_a_rung, chance_of_promotion
from raytrack.tune.schedulers.space import Space


@given(st.floats(1, 60), st.integers(1, 60), st.sampled_from([0, 0.1, 0.5]), st.randoms())
def test_the_ladder_and_the_validation_plan_spend_what_was_planned(budget, max_t, share, rng):
    assume(budget >= 1 + share)
    spending = spend(budget, max_t, share)
    ladder, plan = (
        Ladder(list(spending.rungs), spending.reduction_factor, places=spending.places),
        late_schedule(spending.rungs, max_t),
    )
    alive, spent = list(map(str, range(spending.trials))), spending.finalists_cost
    for step in range(1, max_t + 1):
        spent += len(alive) * (1 / max_t + plan.rollouts(step, 8) / 8 * share / (1 - share) / 20)
        if step in spending.rungs:
            for trial in alive:
                ladder.record(trial, step, rng.random())
            alive = [trial for trial, (verdict,) in ladder.decide(alive).items() if verdict.action == "promote"]
    assert spent == pytest.approx(spending.cost) and spent <= budget + 1e-6 and alive
    first = spending.stages[0]
    assert budget - spent < (first.training + first.validation) / first.trials + 1e-6


def test_the_plan_prints_its_rungs_and_unpacks_into_tune():
    plan = pickle.loads(pickle.dumps(raytrack.plan_sweep(8, 300)))
    assert tune.TuneConfig(**plan).num_samples == plan.num_samples == 35
    assert str(plan).splitlines()[2].split() == ["rung", "at", "30", "35", "3.50", "0.19", "3.69"]


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0.5},
        {"budget": float("inf")},
        {"max_t": 2.5},
        {"validation_share": 1},
        {"finalists": 1000},
        {"grace_period": 2},
        {"time_attr": "time_total_s"},
    ],
)
def test_a_plan_that_cannot_work_is_refused_by_name(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        raytrack.plan_sweep(**{"budget": 4, "max_t": 20, **options})


def test_the_model_finds_log_integer_and_categorical_optima():
    domains = {"lr": tune.loguniform(1e-6, 1), "net": {"depth": tune.randint(1, 11)}, "pair": [0, tune.choice("abc")]}
    space, rng, configs = Space({**domains, "fixed": 1}), np.random.default_rng(0), []

    def score(one):
        return -abs(np.log10(one["lr"]) + 5) / 2 + one["net"]["depth"] / 5 + 1.5 * (one["pair"][1] == "b")

    for count in range(60):
        points, scores = np.array(list(map(space.point_of, configs))), np.array(list(map(score, configs)))
        model = (
            surrogate.fit(space.levels, points, surrogate.gains(scores, 0)) if count >= surrogate.RANDOM_START else None
        )
        configs.append(space.config_at(next(surrogate.draws(space.levels, model, rng))))
    late = configs[40:]
    assert np.median([one["lr"] for one in late]) < 1e-4 and np.median([one["net"]["depth"] for one in late]) >= 8
    assert [one["pair"] for one in late].count([0, "b"]) >= 14
    assert all(type(one["net"]["depth"]) is int and 1e-6 <= one["lr"] <= 1 and len(one) == 3 for one in configs)


def test_the_first_configs_cover_each_range():
    points = np.array(list(itertools.islice(surrogate.draws([0, 3], None, np.random.default_rng(0)), 12)))
    assert sorted((6 * points[:, 0]).astype(int)) == sorted([*range(6)] * 2)
    assert sorted(points[:, 1]) == sorted([0, 1, 2] * 4)


def test_early_harm_and_noise_teach_the_searcher_nothing_and_a_failure_does():
    scores = np.array([0.501, 0.5, 0.499, 0.5, 0.502, 0.3, 0.1, -np.inf])
    target = surrogate.gains(scores, 0.02)
    assert np.ptp(target[:-1]) < 0.15 and target[-1] == -1


@given(st.lists(st.floats(-1e9, 1e9) | st.just(-np.inf), min_size=1, max_size=12))
def test_an_allowance_is_at_most_three_standard_errors(scores):
    points = np.linspace(0, 1, len(scores))[:, None]
    assert abs(surrogate.allowances([0], points, np.array(scores), 0.01)).max() <= 0.03


def test_a_trial_that_was_cut_takes_no_place_when_allowances_change():
    ladder = Ladder([1], 3, places=())
    for trial, score in {"a": 0.5, "b": 0.51, "c": 0.52, "d": 0.53}.items():
        ladder.record(trial, 1, score)
    assert sorted(ladder.decide(["c", "d"], unmade=2)) == ["a", "b"]
    ladder.allow({"a": 0.1, "b": 0.1, "c": 0.0, "d": 0.0})
    assert not ladder.decide(["c", "d"], unmade=1)
    assert [one.action for (one,) in ladder.decide(["c", "d"]).values()] == ["promote", "promote"]


@pytest.mark.parametrize(
    "domain", [tune.grid_search([1]), tune.sample_from(lambda _: 1), tune.choice([{"a": tune.uniform(0, 1)}, 1])]
)
def test_a_space_that_cannot_be_searched_is_refused_by_name(domain):
    with pytest.raises(ValueError, match="'odd'"):
        Space(inject_placeholders({"odd": domain, "lr": tune.uniform(0, 1)}, create_resolvers_map()))


@pytest.mark.parametrize(("places", "promoted"), [(None, 3), ((), 1), ((4,), 2)])
def test_an_extended_ladder_can_keep_to_its_quota(places, promoted):
    earlier = {}
    for ladder, batch in ((Ladder([1], 3), [0.1] * 6), (Ladder([1], 3, places=places), [0.9] * 3)):
        for trial, (verdict,) in earlier.items():
            ladder.settle(trial, verdict)
        for at, score in enumerate(batch):
            ladder.record(f"{score}{at}", 1, score)
        earlier = ladder.decide([])
    verdicts = [one.action for (one,) in earlier.values()]
    assert verdicts.count("promote") == promoted


@pytest.mark.parametrize(
    ("situation", "action"),
    [
        (Situation(False, 0.1, 300, 10), "wait"),
        (Situation(True, 0.9, 300, 600), "continue"),
        (Situation(True, 0.1, 300, 600), "pause"),
        (Situation(True, 0.9, 300, 600, affordable=False), "pause"),
        (Situation(True, 0.9, 2, 0.1), "pause"),
        (Situation(True, 0.9, None, None), "pause"),
    ],
)
def test_a_pause_is_weighed_against_a_restart(situation, action):
    assert at_a_rung(situation)[0] == action


def test_the_chance_of_promotion_follows_the_rank():
    assert chance_of_promotion(0, 1, 3) == pytest.approx(1 / 3)
    assert chance_of_promotion(0, 20, 3) > 0.99 > 0.01 > chance_of_promotion(15, 20, 3)


@pytest.mark.ray
def test_a_rounded_range_has_one_zero():
    from ray import tune

    from raytrack.tune.schedulers.space import Space

    space = Space({"x": tune.quniform(-2, 2, 1)})
    assert len({space.identity(space.config_at([at / 1000])) for at in range(1000)}) == 5
