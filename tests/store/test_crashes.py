import math
import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raytrack
from raytrack.metrics import codec
from raytrack.store import format
from raytrack.store.folder import Folder
from tests.store.faults import Crash, Faulty
from tests.store.sweeps import Driver, Loop, by, local, steps_on_disk

SCORES = {2: 0.5, 4: 0.9, 6: 0.1, 8: 0.7, 10: 0.2}


def run(root, crash_at=None):
    """Run or resume one trial. Returns whether it ended, the step it resumed from, and the last it committed."""
    disk, resumed, committed = Faulty(root), None, 0
    disk.crash_at = crash_at
    try:
        loop = Loop(Folder(disk.filesystem, "./t"))
        resumed = loop.start().step
        for step in range(resumed + 1, 11):
            loop.report({"score": SCORES.get(step)}, save=step in SCORES)
            committed = step if step in SCORES else committed
        loop.finish()
    except Crash:
        return False, resumed, committed
    return True, resumed, committed


def check_whole(root):
    assert steps_on_disk(root / "t") == [4, 8, 10]
    assert all(len(list(folder.iterdir())) == 2 for folder in root.glob("t/checkpoint_*"))
    assert raytrack.load(root).history()["training_iteration"].to_pylist() == list(range(1, 11))
    assert len(list(root.glob("t/journal/*"))) == 2


def test_a_crash_at_any_storage_operation_loses_nothing(tmp_path):
    for crash_at in count():
        root = tmp_path / str(crash_at)
        root.mkdir()
        ended, _, committed = run(root, crash_at)
        if committed:
            assert all(Path(one.path, "weights").exists() for one in raytrack.load(root).checkpoints())
        assert run(root)[1] >= committed
        check_whole(root)
        if ended:
            break
    assert crash_at > 50


@pytest.mark.parametrize("left", ["an orphan", "half an eviction"])
def test_nor_does_a_second_crash_while_reconciling(tmp_path, left):
    for first in count(20):
        (crashed := tmp_path / f"first{first}").mkdir()
        committed = run(crashed, first)[2]
        halves = [folder for folder in crashed.glob("t/checkpoint_*") if len(list(folder.iterdir())) == 1]
        if halves and (halves[0] == max(crashed.glob("t/checkpoint_*"))) == (left == "an orphan"):
            break
    for second in range(30):
        root = shutil.copytree(crashed, tmp_path / str(second))
        run(root, second)
        assert run(root)[1] >= committed
        check_whole(root)


def test_a_report_lists_only_its_own_checkpoint(tmp_path):
    disk = Faulty(tmp_path)
    loop = Loop(Folder(disk.filesystem, "./t")).start()
    disk.operations.clear()
    loop.scores(1, 2, 3, 4)
    assert [path for operation, path in disk.operations if operation in ("list", "read")] == [
        f"./t/checkpoint_00000{at}" for at in range(4)
    ]


def test_a_full_disk_deletes_nothing_is_reported_and_is_retried(tmp_path, said):
    disk = Faulty(tmp_path)
    loop = Loop(Folder(disk.filesystem, "./t"), by("score", per_trial=1)).start().scores(1)
    disk.full = "journal"
    loop.scores(2, 3)
    assert steps_on_disk(tmp_path / "t") == [1, 2, 3]
    assert len(said("No space left")) == 1
    disk.full = None
    loop.driver.writer.drain()
    assert steps_on_disk(tmp_path / "t") == [3]
    assert len(raytrack.load(tmp_path).history()) == 3


def test_an_unstored_checkpoint_pushes_out_no_other_trials(tmp_path):
    disk, retention = Faulty(tmp_path), by("score", overall=1)
    safe = Loop(Folder(disk.filesystem, "./a"), retention).start().scores(5, 1)
    unsafe = Loop(Folder(disk.filesystem, "./b"), retention, safe.driver).start().scores(0)
    disk.full = "b/journal"
    unsafe.scores(9)
    safe.scores(2)
    assert steps_on_disk(tmp_path / "a") == [1, 3]


def test_keep_one_across_processes(tmp_path):
    one = by(per_trial=1)
    Loop(local(tmp_path / "t"), one).start().scores(1)
    disk = Faulty(tmp_path)
    Loop(Folder(disk.filesystem, "./t"), one).start().scores(1)
    assert steps_on_disk(tmp_path / "t") == [2]
    assert disk.operations[-4:-3] == [("write", "./t/journal/00000003/00000004.jsonl")]
    assert [operation for operation, _ in disk.operations].index("delete") == len(disk.operations) - 3


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, math.nan, "x", -math.inf, 1, 2])), max_size=16),
    st.sampled_from(["max", "min"]),
    st.integers(1, 3),
    st.booleans(),
)
def test_retention_matches_a_naive_model(reports, mode, keep, overall):
    retention = by("score", mode, None, keep) if overall else by("score", mode, keep)
    with tempfile.TemporaryDirectory() as root:
        driver, history = Driver(local(root)), []
        loops = {trial: Loop(local(root) / trial, retention, driver).start() for trial in "abc"}
        for trial, score in reports:
            loops[trial].scores(score)
            history.append((trial, loops[trial].step, score))
            newest_first = history[::-1]
            scored = [one for one in newest_first if one[2] in (1, 2)]
            scored.sort(key=lambda report: report[0])  # Of equal scores, the first trial wins.
            ranked = sorted(scored, key=lambda one: one[2], reverse=mode == "max")
            ranked += [one for one in newest_first if one not in scored]
            for name, loop in loops.items():
                pool = ranked if overall else [one for one in ranked if one[0] == name]
                expected = {step for owner, step, _ in pool[:keep] if owner == name} | {loop.step} - {0}
                assert steps_on_disk(Path(root, name)) == sorted(expected)


def test_one_budget_ranks_only_the_trials_that_can_hold_its_best(tmp_path):
    driver = Driver(local(tmp_path))
    loops = [Loop(local(tmp_path / str(at)), by("score", overall=2), driver).start() for at in range(12)]
    for at, loop in enumerate(loops):
        loop.scores(at * 5 % 12, -1)
        assert len(driver.engine._contenders) <= 2
    kept = [steps_on_disk(tmp_path / str(at)) for at in range(12)]
    assert kept == [[1, 2] if at in (2, 7) else [2] for at in range(12)]
    for loop in loops:
        loop.finish()
    assert sorted(one.score("score") for one in raytrack.load(tmp_path).checkpoints()) == [10, 11]


@pytest.mark.parametrize("damage", ["flipped", "empty", "removed"])
def test_whichever_record_is_damaged_nothing_is_deleted_on_its_account(tmp_path, said, damage):
    Loop(local(tmp_path / "whole/t")).start().scores(0.9, 0.1, 0.8, 0.2)
    before = steps_on_disk(tmp_path / "whole/t")
    files = sorted(tmp_path.glob("whole/t/journal/**/*.jsonl"), key=lambda file: file.name)
    for file in files[: -1 if damage == "removed" else None]:
        root = shutil.copytree(tmp_path / "whole", tmp_path / file.name)
        record = root / file.relative_to(tmp_path / "whole")
        data = bytearray(record.read_bytes())
        data[-9] ^= 1
        record.write_bytes(data if damage == "flipped" else b"")
        if damage == "removed":
            record.unlink()
        Loop(local(root / "t")).start().scores(1, 1, 1).finish()
        assert said(record.name, str(root / "t/journal"))
        assert set(before) <= set(steps_on_disk(root / "t"))


@pytest.mark.parametrize("name", ["../../outside", "{outside}", "..", "", "journal", "checkpoint_1/../../../outside"])
def test_a_record_cannot_name_anything_but_a_checkpoint(tmp_path, said, name):
    (tmp_path / "outside").mkdir()
    Loop(local(tmp_path / "sweep/t")).start().scores(1)
    event = {"event": "evict", "name": name.format(outside=tmp_path / "outside")}
    (tmp_path / "sweep/t/journal/00000003.jsonl").write_bytes(format.record([codec.dumps(event)]))
    Loop(local(tmp_path / "sweep/t")).start()
    assert (tmp_path / "outside").exists() and steps_on_disk(tmp_path / "sweep/t") == [1]
    assert said("00000003.jsonl", "not a checkpoint's name")


def test_a_link_in_place_of_a_checkpoint_is_not_followed(tmp_path):
    loop = Loop(local(tmp_path / "sweep/t"), by(per_trial=1)).start().scores(1)
    (tmp_path / "sweep/t/checkpoint_000000").rename(tmp_path / "archived")
    (tmp_path / "sweep/t/checkpoint_000000").symlink_to(tmp_path / "archived")
    loop.scores(2)
    assert (tmp_path / "archived/weights").exists()


def test_folders_that_are_not_provably_ours_stay(tmp_path):
    Loop(local(tmp_path / "t")).start().scores(1)
    for name in ("checkpoint_000001", "checkpoint_000050", "checkpoint_best"):
        (tmp_path / "t" / name).mkdir()
    Loop(local(tmp_path / "t")).start()
    assert [path.name[11:] for path in sorted(tmp_path.glob("t/checkpoint_*"))] == ["000000", "000050", "best"]


def test_a_newer_format_is_refused(tmp_path):
    Loop(local(tmp_path / "t")).start().scores(1)
    (tmp_path / "t/journal/00000003.jsonl").write_bytes(b'{"raytrack":99}\n')
    for opener in (lambda: raytrack.load(tmp_path), lambda: Loop(local(tmp_path / "t"))):
        with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
            opener()


def test_an_oversized_report_keeps_its_score(tmp_path, said):
    Loop(local(tmp_path / "t")).start().report({"score": 1, "bulk": [0] * 2_000_000})
    assert raytrack.load(tmp_path).best("score").metrics["bulk"].startswith("<repr")
    assert len(said("bulk", "1,000,000")) == 1


def test_folder_names_that_plain_ray_has_used_again_are_adopted_afresh(tmp_path):
    Loop(local(tmp_path / "t"), by("score", per_trial=1)).start().scores(0.1, 0.5, 0.2)
    (tmp_path / "t/checkpoint_000000").mkdir()
    for name in ("weights", "optimizer"):
        (tmp_path / "t/checkpoint_000000" / name).write_text("7")
    snapshot = {f"checkpoint_00000{at}": {"score": 0.9 + at, "training_iteration": 7 + at} for at in (0, 1)}
    Loop(local(tmp_path / "t"), by("score"), in_snapshot=snapshot, ran_without_us=True)
    assert sorted(one.score("score") for one in raytrack.load(tmp_path).checkpoints()) == [0.2, 0.9, 1.9]


def test_checkpoints_saved_while_the_journal_could_not_be_written_are_no_orphans(tmp_path, said):
    disk = Faulty(tmp_path)
    loop = Loop(Folder(disk.filesystem, "./t")).start().scores(0.1)
    disk.full = "journal"
    loop.scores(0.9, 0.2)
    assert Loop(local(tmp_path / "t")).start().step == 1
    assert steps_on_disk(tmp_path / "t") == [1, 2, 3]
    assert len(said("kept, but not resumed from")) == 2
