"""``raytrack prune`` and the overview. tests/cli/test_commands.py has what it keeps and deletes."""

from raytrack.results import overview
from raytrack.results.experiment import open_sweep
from tests.cli.test_commands import run
from tests.store.sweeps import Loop, by, describe, local, write_overview


def test_the_overview_names_no_checkpoint_that_prune_has_deleted(tmp_path):
    Loop(local(tmp_path / "a"), by("score")).start().scores(1, 9, 2).finish()
    describe(tmp_path, by("score"))
    write_overview(tmp_path, open_sweep(tmp_path).objectives)

    run("prune", tmp_path, "--keep", 1, "--delete")

    folder = local(tmp_path)
    trial = overview.read(folder, folder.folders(), None).trials.get("a")
    # A trial that the overview leaves out is read from its own journal.
    assert trial is None or "checkpoint_000000" not in trial.state.checkpoints
    assert not (tmp_path / "a/checkpoint_000000").exists()
