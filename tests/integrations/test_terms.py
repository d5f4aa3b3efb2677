"""How the trials of a sweep come to validate alike."""

from concurrent.futures import ThreadPoolExecutor

from pyarrow.fs import LocalFileSystem

from raytrack.integrations.common.validation_terms import Agreement, Terms
from raytrack.store.folder import Folder


def agreement(sweep, trial, run="first"):
    return Agreement(Folder(LocalFileSystem(), f"{sweep}/{trial}"), run, "sampling")


def test_trials_that_begin_at_once_all_get_the_terms_of_one(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        agreed = list(pool.map(lambda k: agreement(tmp_path, k).join(Terms(k=k)), range(1, 9)))
    assert len({terms.k for terms in agreed}) == 1


def test_terms_outlast_a_run_only_once_a_validation_has_used_them(tmp_path):
    agreement(tmp_path, "a").join(Terms(k=16))
    mended = agreement(tmp_path, "a", "second")
    mended.settle(mended.join(Terms(k=4)))
    assert agreement(tmp_path, "b", "third").join(Terms(k=8)).k == 4


def test_the_claim_of_a_trial_that_died_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrack.integrations.common.validation_terms._CLAIM_SECONDS", 0.0)
    dead = agreement(tmp_path, "dead")
    dead._folder.create()
    dead._folder.write(dead._claim, b"claim")
    assert agreement(tmp_path, "a").join(Terms(k=4)).k == 4
