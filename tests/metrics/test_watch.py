import pytest

from raytrack.metrics.watch import NameWatch, Need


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


def watching_a_file(name, need=Need.NAMED):
    watch = NameWatch(name, need)
    watch.expect(name, "the checkpoints' score")
    return watch


@pytest.mark.parametrize("name", ["val/accuracy", "Val_Accuracy", "valAccuracy", "val_acuracy", "val_accurracy"])
def test_a_sweep_files_metric_that_is_spelt_otherwise_is_a_mistake_at_once(name):
    assert "the program reports 'val_accuracy'" in watching_a_file(name).observe({"val_accuracy": 1})


@pytest.mark.parametrize(
    "pair",
    ["best_loss test_loss", "acc1 acc5", "top1 top11", "mse rmse", "rmse rmsle", "val_loss eval_loss", "pass@k pass^k"],
)
def test_another_metric_of_a_like_name_is_no_mistake(pair, said):
    for name, other in (pair.split(), pair.split()[::-1]):
        watch = watching_a_file(name)
        assert watch.observe({other: 1}) is None and watch.observe({name: 1}) is None
        watch.trial_ended()
    assert not said()


def test_wandbs_summary_of_a_metric_is_refused_but_a_nested_name_is_not():
    assert "Set metric.name to 'loss'" in watching_a_file("loss.min").observe({"loss": 1})
    assert watching_a_file("reward.max").observe({"reward.max": 1, "reward.min": 0}) is None


@pytest.mark.parametrize(("need", "advice"), [(Need.NAMED, "Correct metric.name"), (Need.ASSUMED, "has no metric")])
def test_a_whole_trial_without_a_sweep_files_metric_ends_the_sweep(need, advice):
    watch = watching_a_file("score", need)
    watch.observe({"loss": 1, "done": False})
    watch.trial_ended(whole=False)
    with pytest.raises(ValueError, match=advice) as raised:
        watch.trial_ended()
    assert "Nearest names: 'loss'." in str(raised.value)


def test_an_optional_metric_is_never_missed(said):
    watch = watching_a_file("val/pass_k", Need.OPTIONAL)
    watch.observe({"val/pass": 1})
    watch.trial_ended()
    assert not said() and not watch.missing
