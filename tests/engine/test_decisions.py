"""The schedulers' decisions, through the shipped driver and workers' side, on an untroubled simulated sweep."""

import pytest

from raytrack.scheduling.budget import spend
from raytrack.scheduling.halving import Halving
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.planned import Planned
from tests.engine.simulation import PlannedInASpace, World

PLAIN = {"rates": {}, "style": "background", "scoring": "loop", "ranks": 1, "stride": 1, "runs_on": False}


def sweep(make_judge, scores, steps, places=1, **choices):
    """``scores`` has a score or a list of them for each trial."""

    def score(trial, step):
        own = scores[int(trial[1:])]
        return own[step - 1] if isinstance(own, list) else own

    own = {"make_judge": make_judge, "score": score, "steps": steps, "count": len(scores), "places": places}
    world = World(0, **{**PLAIN, "scheduler": "own", "saves_at": lambda *_: True, **own, **choices})
    world.run()
    return world


def states(world):
    return [world.holder.engine[key] for key in world.holder.trials]


def reached(world):
    return [(state.last_row or {}).get("training_iteration", 0) for state in states(world)]


def actions(world):
    return [[one.action for one in state.decisions] for state in states(world)]


def test_a_target_and_patience_stop_their_trials():
    world = sweep(lambda: Judge("score", target=0.6, patience=2), [[0.4, 0.65, 0.9, 1], [0.3, 0.2, 0.2, 0.5]], 4)
    assert reached(world) == [2, 3] and [state.stop.cause for state in states(world)] == ["target", "patience"]


def test_a_winner_ends_the_sweep():
    world = sweep(lambda: Judge("score", target=0.8, stop_experiment=True), [[0.1, 0.9, 1], 0.1, 0.1, 0.1], 3)
    assert reached(world) == [2, 0] and states(world)[1].stop.cause == "experiment"


def test_a_trial_that_is_added_after_a_winner_has_ended_the_sweep_runs():
    world = sweep(lambda: Judge("score", target=0.8, stop_experiment=True), [0.9], 3)
    world.score = lambda *_: 0.1
    world.advance(1)
    world.user.add()
    world.run()
    assert reached(world) == [1, 3]


def test_an_added_trial_that_wins_too_does_not_stop_the_next_after_a_crash():
    world = sweep(lambda: Judge("score", target=0.8, stop_experiment=True), [0.9], 3)

    def score(trial, step):
        second = world.trials.index(trial) == 2
        if second and not crashed:
            crashed.append(step)
            world.holder.connection.dead = True
        return 0.1 if second else 0.9

    crashed, world.score = [], score
    world.advance(1)
    world.user.add()
    world.user.add()
    world.run()
    assert crashed and reached(world) == [1, 1, 3]


def test_a_plan_gives_an_added_trial_a_place_by_its_rank_and_its_own_trials_what_they_had():
    def run(added):
        scores = [(7 * at % plan.trials + 1) / 20 for at in range(plan.trials)] + added
        own = {"make_judge": lambda: Planned(plan, "score"), "steps": 20, "count": plan.trials, "places": 1}
        world = World(0, **PLAIN | own, scheduler="own", saves_at=lambda *_: True)
        world.score = lambda trial, step: scores[world.trials.index(trial)]
        for _ in added:
            world.user.add()
        world.run()
        return [world.audit.steps[key][-1] for key in world.trials]

    plan = spend(4, 20)
    assert run([0.99, 0.01]) == [*run([]), 20, plan.rungs[0]]


@pytest.mark.parametrize("places", [1, 2, 6])
@pytest.mark.parametrize("scoring", ["loop", "later"])
def test_halving_brings_the_best_to_the_end_however_many_run_at_once(places, scoring):
    scores = [0.3, 0.9, 0.1, 0.8, 0.2, 0.4]
    world = sweep(lambda: Halving("score", max_t=9), scores, 9, places, scoring=scoring)
    assert [at for at, steps in enumerate(reached(world)) if steps == 9] == [1, 3]
    assert scoring == "later" or reached(world) == [1, 9, 1, 9, 1, 1]


def test_no_trial_is_paused_while_none_needs_its_place():
    world = sweep(lambda: Halving("score", max_t=3), [0.1, 0.8, 0.9], 3, places=3)
    assert reached(world) == [1, 3, 3] and not any("pause" in own for own in actions(world)[1:])


@pytest.mark.parametrize("loop", [{}, {"scoring": "later"}, {"scoring": "evaluator"}, {"stride": 4}], ids=str)
@pytest.mark.parametrize("places", [1, 3])
def test_a_plan_brings_two_trials_to_the_end_within_its_budget(loop, places):
    plan = spend(4, 20)
    scores = [(7 * at % plan.trials + 1) / 20 for at in range(plan.trials)]
    world = sweep(lambda: Planned(plan, "score"), scores, 20, places, **loop)
    assert reached(world).count(20) == 2 and sum(reached(world)) <= plan.most_t
    tried = [score for score, steps in zip(scores, reached(world), strict=False) if steps >= 4 or not loop]
    ends = [score for score, steps in zip(scores, reached(world), strict=False) if steps == 20]
    assert max(ends) == max(tried)


def test_a_schedulers_error_on_a_late_score_is_its_own_and_the_other_scores_are_kept():
    class Failing(Judge):
        def _validated(self, trial, metrics):
            if "score" in metrics:
                raise ZeroDivisionError

    world = World(0, **PLAIN | {"scoring": "later", "make_judge": lambda: Failing("score"), "score": lambda *_: 0.5})
    with pytest.raises(ZeroDivisionError):
        world.run()
    assert any(one.evaluated for state in states(world) for one in state.checkpoints.values())
    assert not world.holder.writer.retries._failing


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
@pytest.mark.parametrize(("dip", "wins"), [(0.015, True), (0.2, False)])
def test_a_plan_is_patient_with_a_small_dip_among_configs_that_move_the_score(mode, sign, dip, wins):
    """Low rates change nothing, the two highest do harm, and the one below them dips before it learns."""
    plan = spend(4, 20)
    still = [0.5 + at % 3 / 1000 for at in range(plan.trials - 3)]
    late = [1 + sign * one for one in [0.5 - dip] * 5 + [0.9] * 15]
    scores = [*(1 + sign * one for one in still), late, 1 + sign * 0.3, 1 + sign * 0.2]
    assert reached(sweep(lambda: Planned(plan, "score", mode=mode, collapse=None), scores, 20))[-3] == 2
    world = sweep(lambda: PlannedInASpace(plan, "score", mode=mode, collapse=None), scores, 20)
    assert reached(world)[-3:] == [20 if wins else 2, 2, 2] and reached(world).count(20) == 2
    assert any("with an allowance of +0.0" in one.reason for one in states(world)[-3].decisions)


@pytest.mark.parametrize(("budget", "trials", "factor"), [(2, 1, 3), (4, 12, 3), (8, 27, 3), (12, 34, 2.5)])
def test_a_plan_that_a_release_began_resumes_with_its_own_rungs_and_trials(budget, trials, factor):
    begun = {"budget": budget, "max_t": 20, "rungs": [2, 6], "trials": trials, "reduction_factor": factor, "places": []}
    judge = Planned(plan := spend(budget, 20), "score")
    judge.continue_from(begun, plan.trials)
    assert plan.trials > judge.trials == trials
    assert judge.shape().items() >= {"reduction_factor": factor, "max_t": 20}.items()
    assert judge.shape()["rungs"] == [2, 6]


def test_a_plan_whose_trial_passes_its_rungs_unscored_is_stopped_there():
    plan = spend(4, 20)
    with pytest.raises(
        ValueError, match=r"t0 has passed the plan's last rung, at 6, without a 'score'.*can be resumed"
    ):
        sweep(lambda: Planned(plan, "score"), [None] * plan.trials, 20)
