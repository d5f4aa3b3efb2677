"""The bill of a made-up journal, in which every second is known. Ray is not started."""

import raytrack
from raytrack.engine.events import Decided, Failed, Reported, Started
from tests.store.sweeps import Loop, by, describe, local


def test_each_second_that_a_trial_held_its_gpus_is_in_exactly_one_part(tmp_path):
    """A step trains for 10 s. The first attempt lasts from 100 to 178, and the second from 1000 to 1043."""
    trial = Loop(local(tmp_path / "a"))

    def report(step, time, metrics=None, saving=None):
        trial.record(Reported({"training_iteration": step, **(metrics or {})}, time, saving))

    trial.record(Started(0, {}, 105, gpus=2, held_since=100))
    report(1, 130)  # 20 s of starting.
    report(2, 143, saving=3)
    trial.record(Decided("wait", "rung", "", time=143))
    trial.record(Decided("promote", "rung", "", time=148))
    # That upload and that wait come again here, both in a span around the report and in the report's own time.
    report(3, 162, {"timing/save/mean": 8, "wait/report/mean": 8, "timing/evaluate/mean": 4})
    report(4, 172)  # The crash throws this step away, and 6 s of the next.
    trial.record(Failed("MemoryError", 178))
    trial.engine.set_state(trial.key, "failed", 178)

    trial.record(Started(3, {}, 1000, gpus=2))
    report(4, 1025)  # 15 s of starting.
    report(5, 1037, {"timing/save/mean": 2})
    trial.engine.set_state(trial.key, "finished", 1043)  # 6 s of work after the last report.
    trial.driver.writer.drain()
    describe(tmp_path, by("score"))

    (bill,) = raytrack.load(tmp_path).costs().to_pylist()
    expected = {"starting": 20 + 15, "training": 50, "validating": 4, "saving": 3 + 2, "redone": 10 + 6, "other": 5 + 6}
    parts = {part: bill[f"{part}_seconds"] for part in expected}
    assert parts == expected
    assert sum(parts.values()) == bill["held_seconds"] == 78 + 43
    assert bill["gpus"] == 2
