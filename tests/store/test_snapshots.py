import json
from itertools import count

from raytrack.store import snapshots
from raytrack.store.folder import Folder
from tests.store.faults import Crash, Faulty
from tests.store.sweeps import local


def entries(ids):
    return [[json.dumps({"trial_id": one}), "{}"] for one in ids]


def searcher(session, ids):
    return {f"searcher-state-{session}.pkl": ids.encode()}


def save(folder, session, ids):
    listed = {f"experiment_state-{session}.json": json.dumps({"trial_data": entries(ids)}).encode()}
    snapshots.save(folder, listed | searcher(session, ids))


def add(folder, session, ids):
    snapshots.add(folder, session, entries(ids[-1]), searcher(session, ids))


def resumed(folder):
    """The trials that a resume gets, and those that its searcher knows."""
    snapshots.mend(folder)
    session = snapshots.sessions(folder)[-1]
    added, files = snapshots.missing(folder)
    listed = json.loads(folder.read(f"experiment_state-{session}.json"))["trial_data"] + added
    name = f"searcher-state-{session}.pkl"
    known = files.get(name) or (folder.read(name) if folder.has(name) else b"")
    return "".join(json.loads(state)["trial_id"] for state, _ in listed), known.decode()


def test_a_crash_at_any_storage_operation_loses_no_trial_that_was_stored(tmp_path):
    steps = [(save, "1", "a"), (add, "1", "ab"), (add, "1", "abc"), (save, "1", "abcd"), (add, "1", "abcde")]
    steps += [(save, "2", "abcde"), (add, "2", "abcdef")]
    for crash_at in count():
        (tmp_path / str(crash_at)).mkdir()
        disk, stored = Faulty(tmp_path / str(crash_at)), ""
        disk.crash_at = crash_at
        try:
            for store, session, ids in steps:
                store(Folder(disk.filesystem, "sweep"), session, ids)
                stored = ids
        except Crash:
            pass
        if stored:
            trials, known = resumed(local(tmp_path / f"{crash_at}/sweep"))
            assert "abcdef".startswith(trials) and trials.startswith(stored) and trials.startswith(known)
        if stored == "abcdef":
            break
    assert crash_at > 25 and known == "abcdef"


def test_additions_outlive_a_torn_snapshot_and_yield_to_a_newer_one(tmp_path):
    folder, file = local(tmp_path), tmp_path / "experiment_state-1.json"
    save(folder, "1", "a")
    add(folder, "1", "ab")
    file.write_text("{")
    assert resumed(folder) == ("ab", "ab")
    file.write_text(json.dumps({"trial_data": entries("abc")}))
    assert snapshots.missing(folder) == ([], {})


def test_additions_are_not_applied_to_another_sessions_snapshot(tmp_path):
    save(local(tmp_path), "1", "a")
    add(local(tmp_path), "1", "ab")
    (tmp_path / "experiment_state-2.json").write_text(json.dumps({"trial_data": entries("x")}))
    assert snapshots.missing(local(tmp_path)) == ([], {})


def test_a_damaged_addition_is_named_and_the_searcher_stays_before_it(tmp_path, said):
    for store, ids in ((save, "a"), (add, "ab"), (add, "abc"), (add, "abcd")):
        store(local(tmp_path), "1", ids)
    (tmp_path / "raytrack/added-00000002.zip").write_bytes(b"")
    assert resumed(local(tmp_path)) == ("abd", "ab") and said("added-00000002.zip", "damaged")
