import pytest

import raytrack
from raytrack.engine.events import Evicted, Scored
from raytrack.policy.objective import Objectives
from raytrack.results import overview
from raytrack.results.leaderboard import leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store import compaction, table
from raytrack.store.folder import Folder
from tests.store.faults import Faulty
from tests.store.sweeps import Loop, by, describe, local, write_overview


def test_a_history_written_in_chunks_is_the_same_as_one_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(compaction, "_FRAME", 5000)
    loop = Loop(local(tmp_path / "t"), by()).start()
    for step in range(1, 701):
        late = {"new": [step], "mixed": "text", "n": 0.5} if step > 600 else {"mixed": step, "n": step}
        loop.report({"score": step, "never": None, **late}, save=step % 100 == 0)
    loop.record(Scored("checkpoint_000005", "judge", {"judged": 1}))
    loop.flush()
    whole = raytrack.load(tmp_path).history()
    loop.finish()
    assert len(list(tmp_path.glob("t/journal/*"))) == 2
    assert raytrack.load(tmp_path).history().to_pydict() == whole.to_pydict()
    assert whole["judged"].to_pylist()[599] == 1


def test_records_that_come_during_a_compaction_outlive_it(tmp_path):
    loop = Loop(local(tmp_path / "t"), by()).start().scores(1, 2, 3)
    last = loop.driver.writer.journal("t").seal()
    for name in ("checkpoint_000000", "checkpoint_000001"):
        loop.record(Evicted(name))
        loop.flush()
    compaction.compact(loop.folder, last)
    [trial] = StoredSweep(local(tmp_path)).trials
    assert list(trial.state.checkpoints) == ["checkpoint_000002"] and not trial.state.damage


@pytest.mark.parametrize("small", [0, 64_000])
def test_a_finished_sweeps_leaderboard_takes_as_many_requests_for_many_trials(tmp_path, monkeypatch, small):
    monkeypatch.setattr(overview, "_SMALL", small)

    def board(metric=None):
        disk.operations.clear()
        found = leaderboard(StoredSweep.for_leaderboard(Folder(disk.filesystem, "sweep"), metric), metric)
        assert found.trials == leaderboard(StoredSweep(local(root)), metric).trials
        return len(disk.operations)

    disk, root = Faulty(tmp_path), tmp_path / "sweep"
    for trial in range(8):
        Loop(local(root / f"t{trial}")).start().report({"score": trial, "loss": -trial}).finish()
    describe(root, by("score"))
    write_overview(root, Objectives(("score", "max")))
    assert (board(), board("loss")) == (5, 5 if small else 5 + 8)
    Loop(local(root / "t0")).start().scores(99).finish()
    describe(root, by("score"))
    assert board() > 8
