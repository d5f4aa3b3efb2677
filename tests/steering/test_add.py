"""``raytrack add``. tests/tune/test_steering.py has it with a real driver."""

import numpy as np
import pytest

from raytrack.engine.events import Added, Decided
from raytrack.results.experiment import load, open_sweep
from raytrack.scheduling.interventions import ORIGIN_GONE
from raytrack.steering import adding
from raytrack.store.lease import Lease
from raytrack.store.requests import Requests
from tests.cli.test_commands import run
from tests.steering.test_stop import Clock
from tests.store.sweeps import Loop, by, describe, local

CONFIG = {
    **{"lr": 0.1, "seed": np.int64(0), "name": "a", "fast": True, "betas": (0.9, 0.99), "limit": None, "kind": dict},
    **{"model": {"layers": 2}, "actor.kl": 0},
}


def trial(root, name, config):
    return Loop(local(root / name), by("score"), config=config).start()


@pytest.fixture
def root(tmp_path):
    describe(tmp_path, by("score"))
    trial(tmp_path, "t_1", CONFIG).scores(1, 2, 3).finish()
    trial(tmp_path, "t_2", CONFIG | {"lr": 0.2}).scores(4, 5).finish()
    return tmp_path


def asked(root):
    return Requests(local(root)).look().additions


def test_each_value_of_a_name_adds_a_trial_like_the_leader_or_the_one_named(root):
    assert "The next resume adds them" in run("add", root, "seed=1", "seed=2", "seed=1", "name=b", "name=c")
    run("add", root, "--like", "1", "seed=3")
    found = [(one.like, one.config["lr"], one.config["seed"], one.config["name"]) for one in asked(root)]
    assert found == [*(("t_2", 0.2, seed, name) for seed in (1, 2) for name in "bc"), ("t_1", 0.1, 3, "a")]


def test_without_a_score_there_is_a_config_to_change_only_if_the_trials_share_the_rest(tmp_path):
    describe(tmp_path, by("score"), finished=False)
    assert "Wait for one to start" in run("add", tmp_path, "lr=0.3", code=1)
    for at in (1, 2):
        trial(tmp_path, f"t_{at}", CONFIG | {"lr": at / 10})
    assert "no trial has a 'score' yet" in run("add", tmp_path, "seed=1", code=1)
    assert "the config of trial t_1, with lr=0.3" in run("add", tmp_path, "lr=0.3")


@pytest.mark.parametrize(
    ("word", "changes"),
    [
        ("lr=1e-5", {"lr": 1e-5}),
        ("lr=1", {"lr": 1.0}),
        ("name=007", {"name": "007"}),
        ("name=a=$(b)", {"name": "a=$(b)"}),
        ("fast=false", {"fast": False}),
        ("fast=False", {"fast": False}),
        ("betas=[0.8, 0.9]", {"betas": (0.8, 0.9)}),
        ("limit=3", {"limit": 3}),
        ("limit=all", {"limit": "all"}),
        ("lr=null", {"lr": None}),
        ("model.layers=1e3", {"model": {"layers": 1000}}),
        ("model/layers=3", {"model": {"layers": 3}}),
        ("actor.kl=0.5", {"actor.kl": 0.5}),
    ],
)
def test_a_value_is_of_the_kind_that_the_config_has(root, word, changes):
    run("add", root, word)
    assert repr(asked(root)[0].changes) == repr(changes)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "give NAME=VALUE"),
        (["lr"], "is not NAME=VALUE"),
        (["lr=0.3", "layers=3"], "Nearest names: 'model/layers'"),
        (["lr=fast"], "takes a number"),
        (["lr=__import__('os')"], "takes a number"),
        (["fast=1"], "takes true or false"),
        (["kind=list"], "holds an object"),
        ([f"{name}={at}" for name in ("lr", "seed") for at in range(11)], "121 trials"),
        (["--like", "t_3"], "names no trials"),
        (["--from", "/other/t_9/checkpoint_000001"], "a checkpoint of this sweep"),
        (["--from", "t_2/checkpoint_000007"], "It keeps: checkpoint_000000, checkpoint_000001"),
    ],
)
def test_a_bad_request_is_an_error_and_stores_nothing(root, words, error):
    assert error in run("add", root, *words, code=1) and not asked(root)


def test_a_fork_has_its_checkpoints_config_and_prune_keeps_that_until_it_has_its_own(root):
    run("add", root, "--from", f"{root}/t_1/checkpoint_000000/")
    (request,) = asked(root)
    assert (request.like, request.config["lr"], request.source["name"]) == ("t_1", 0.1, "checkpoint_000000")

    def survives():
        run("prune", root, "--keep-overall", 1, "--delete")
        return (root / "t_1/checkpoint_000000").exists()

    assert survives() and "waits for a driver" in run("why", root, request.trial_id)
    fork = Loop(local(root / request.trial_id), config=CONFIG)
    fork.record(request)
    fork.flush()
    assert survives() and "forked from step 1 of trial t_1" in run("why", root, request.trial_id)
    fork.start().scores(2).finish()
    assert not survives()
    assert load(root).configs("score")["fork_of"].to_pylist() == [None, None, "t_1/checkpoint_000000"]
    assert "(fork of t_1/checkpoint_000000)" in run("status", root)


@pytest.mark.parametrize(("finished", "said"), [(True, "resume with a larger one"), (False, "nothing left to train")])
def test_a_fork_at_max_t_needs_a_larger_one(tmp_path, finished, said):
    describe(tmp_path, by("score"), finished=finished, scheduler={"max_t": 2})
    trial(tmp_path, "t_1", CONFIG).scores(1, 2).finish()
    assert said in run("add", tmp_path, "--from", "t_1", code=int(not finished))
    assert "max_t" not in run("add", tmp_path, "--from", "t_1/checkpoint_000000")


def test_the_command_says_what_the_driver_made_of_it(root):
    def outcome(meanwhile):
        wanted = adding.additions(sweep := open_sweep(root), [f"seed={len(asked(root))}"], None, "t_1")
        return list(adding.add(sweep, wanted, Clock(lambda: meanwhile(wanted[0]))))[-1]

    def take(request, *events):
        loop = Loop(local(root / request.trial_id))
        for event in (request, *events):
            loop.record(event)
        loop.flush()

    with Lease(local(root), "the driver of a sweep"):
        assert "has taken the request" in outcome(take)
        with pytest.raises(ValueError, match="will not run: the checkpoint"):
            outcome(lambda request: take(request, Decided("stop", "user", ORIGIN_GONE)))
        with pytest.raises(ValueError, match="cannot be added: no"):
            outcome(lambda request: Requests(local(root)).refuse(request.trial_id, "no"))
        refused = next(root.glob("raytrack/requests/*.refused")).stem
        assert "cannot be added: no." in run("why", root, refused)
        assert run("why", root, refused, "--json")["state"] == "refused"
        with pytest.raises(TimeoutError, match="stays in storage"):
            outcome(lambda request: None)


def test_a_request_that_is_damaged_misnamed_or_points_outside_the_sweep_is_skipped(root, caplog):
    requests, folder = Requests(local(root)), root / "raytrack/requests"
    requests.add(Added("added_aaaaaa", "t_1", {}, {}, 0.0, {"trial": "..", "name": "checkpoint_0", "metrics": {}}))
    requests.add(Added("added_bbbbbb", "t_1", {}, {}, 0.0))
    (folder / "added_cccccc.add").write_bytes((folder / "added_bbbbbb.add").read_bytes())
    (folder / "added_dddddd.add").write_bytes(b"\x80\x04.")
    assert [one.trial_id for one in asked(root)] == ["added_bbbbbb"] and caplog.text.count("It is skipped") == 3


def test_the_same_add_makes_one_trial_while_the_first_waits(root):
    run("add", root, "seed=1")
    assert "waiting already" in run("add", root, "seed=1")
    assert "waiting already" in run("add", root, "--like", "2", "seed=1")
    trial(root, "t_3", CONFIG | {"lr": 0.3}).scores(9).finish()
    assert "waiting already" in run("add", root, "seed=1")  # Although another trial leads now.
    (request,) = asked(root)

    queued = Loop(local(root / request.trial_id), by("score"))
    queued.record(request)
    queued.flush()
    assert "waiting already" in run("add", root, "seed=1")
    queued.start()
    run("add", root, "seed=1")
    assert len(asked(root)) == 2


def test_a_waiting_trial_that_was_stopped_can_be_added_again(root):
    run("add", root, "seed=1")
    run("stop", root, asked(root)[0].trial_id)
    run("add", root, "seed=1")
    assert len(asked(root)) == 2


def test_a_fork_of_a_damaged_checkpoint_is_refused(root):
    (root / "t_1/checkpoint_000000/weights").unlink()
    assert "is not whole: weights is missing" in run("add", root, "--from", "t_1/checkpoint_000000", code=1)
    assert not asked(root)
