"""Lets a trial wait until the driver has dealt with another's report."""

from ray import tune

from tests.loops import note


class NoteResults(tune.Callback):
    """Notes ``[i, step]`` for each result, after the scheduler has had it."""

    def __init__(self, path):
        self.path = path

    def on_trial_result(self, iteration, trials, trial, result, **info):
        note(self.path, trial.config["i"], result["training_iteration"])
