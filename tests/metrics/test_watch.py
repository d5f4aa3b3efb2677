import pytest

from raytrack.metrics.watch import NameWatch


def watching(name, reported):
    watch = NameWatch()
    watch.expect(name, "the metric", fatal=True)
    watch.observe({reported: 1})
    return watch


@pytest.mark.parametrize("name", ["val/pas_k", "val/pass@k", "pass_k", "eval/pass_k", "val/pass", "Val/Pass_K"])
def test_a_slip_is_named_at_once_and_is_an_error_when_a_trial_ends(said, name):
    watch = watching(name, "val/pass_k")
    assert said("Did you mean 'val/pass_k'")
    with pytest.raises(ValueError, match="val/pass_k"):
        watch.trial_ended()


@pytest.mark.parametrize("reported", ["mean_reward", "train/mean_reward", "val/loss"])
def test_a_metric_that_has_yet_to_come_is_no_slip(said, reported):
    watch = watching("val/mean_reward", reported)
    assert not said()
    watch.trial_ended()
    assert len(said("Nearest names", reported)) == 1
