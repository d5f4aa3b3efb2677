"""The trainers in real sweeps, which are paused, killed and resumed."""

import os
import signal
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import ray.train
from ray.train import ScalingConfig

import raytrack
from raytrack import PassKHalvingScheduler, TrackingCallback
from tests.conftest import slow
from tests.loops import by_index, first_time, keeping, note, notes, sweep

pytestmark = pytest.mark.usefixtures("cluster")


def run_of(kind, folder, kill):
    """The final weights. ``kill`` is called with each step. Without it, the trainer runs as outside a sweep."""
    from tests.integrations import tiny

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if kind == "lightning":
        import lightning
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

        killer = lightning.pytorch.callbacks.LambdaCallback(
            on_before_backward=lambda one, *_: kill and kill(one.global_step)
        )
        spread = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()]} if ranks > 1 else {}
        options = {"max_epochs": 2, "accumulate_grad_batches": 2 // ranks, "callbacks": [killer], **spread}
        trainer, module, *data = tiny.lightning_run(folder, **options)
        with nullcontext() if kill else tiny.outside_the_sweep():
            raytrack.integrations.lightning.fit(trainer, module, *data, save_every=0)
        return tiny.weights(module)
    from transformers import TrainerCallback

    class Killer(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **given):
            kill(state.global_step)

    options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 2, "max_steps": 6}
    trainer = (tiny.reinforced if kind == "trl" else tiny.supervised)(folder, **options)
    if kill:
        trainer.add_callback(Killer)
    with nullcontext() if kill else tiny.outside_the_sweep():
        getattr(raytrack.integrations, kind).fit(trainer)
    return tiny.weights(trainer.model)


@pytest.mark.parametrize("workers", [0, *slow(2)])
@pytest.mark.parametrize("kind", ["trl", *slow("transformers", "lightning")])
def test_a_run_that_is_killed_ends_with_the_weights_of_one_that_is_not(tmp_path, kind, workers):
    def train(config):
        def kill(step):
            if step == 4 and first_time(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)

        note(tmp_path / "weights", run_of(kind, tmp_path / "output", kill), run_of(kind, tmp_path / "bare", None))

    trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=workers)) if workers else train
    experiment = raytrack.load(sweep(trainable, tmp_path, max_failures=1))
    assert [resumed == bare for resumed, bare in notes(tmp_path / "weights")] == [True] * (workers or 1)
    assert (tmp_path / "killed").exists()
    history = experiment.history()
    assert history["global_step"].to_pylist() == [1, 2, 3, 4, 5, 6] and not experiment.verify()
    if kind == "trl":
        assert history["val/rollouts"].to_pylist() == [None, None, 20] * 2
        assert set(history["train/prompts"].to_pylist()) == {workers * 2 or 2}
    if workers:
        from tests.integrations.tiny import OneTrial

        alone = OneTrial(tmp_path / "alone")
        (alone.saves[4],) = [one.path for one in experiment.checkpoints() if one.global_step == 4]
        with alone.attempt_from(4):
            run_of(kind, tmp_path / "output", lambda step: None)
        assert alone.steps_with("global_step")[0] == 5


def test_halving_pauses_and_stops_trl_with_each_checkpoint_scored(tmp_path):
    def train(config):
        from tests.integrations import tiny

        def reward(number, **_):
            return [float(at <= config["i"]) for at in number]

        trainer = tiny.reinforced(tmp_path / "output", reward, save_strategy="no", eval_on_start=True, max_steps=9)
        raytrack.integrations.trl.fit(trainer, k=2)

    pytest.importorskip("trl")
    options = {"scheduler": PassKHalvingScheduler(max_t=4, grace_period=2), "max_concurrent_trials": 1}
    analysis = sweep(train, tmp_path, 3, checkpoint_config=keeping(1), **options)
    assert [trial.last_result["global_step"] for trial in by_index(analysis)] == [2, 4, 4]
    experiment = raytrack.load(analysis)
    assert [(one.global_step, one.score("val/pass_k")) for one in experiment.checkpoints()] == [
        (2, 0.2),
        (4, 0.4),
        (4, 0.6),
    ]
    assert Path(experiment.best("val/pass_k").path, "model.safetensors").exists()
    assert len(experiment.history(superseded=True)) == 3 + 5 + 5


@pytest.mark.slow
def test_each_trial_returns_from_fit_with_its_own_wandb_run_and_goes_on_when_max_t_is_raised(tmp_path):
    def run(max_t, **options):
        def train(config):
            import wandb

            from tests.integrations import tiny

            os.environ["WANDB_DIR"] = str(tmp_path)
            logging = {"report_to": "wandb", "log_completions": True, "save_strategy": "no"}
            with mock.patch.dict(tiny.QUIET, logging):
                trainer = tiny.reinforced(tmp_path / "output", max_steps=max_t, temperature=1.0 + config["i"])
            raytrack.integrations.trl.fit(trainer, k=2)
            trainer.save_model(tmp_path / f"final-{max_t}-{config['i']}")
            note(tmp_path / "runs", wandb.run.id)

        scheduler = PassKHalvingScheduler(max_t=max_t, grace_period=max_t if max_t == 2 else 2, reduction_factor=2)
        return by_index(sweep(train, tmp_path, 2, scheduler=scheduler, max_concurrent_trials=1, **options))

    trials = run(2)
    assert len({run for (run,) in notes(tmp_path / "runs")}) == len(list(tmp_path.glob("final-2-*/*.safetensors"))) == 2
    assert all(len(os.listdir(f"{one.path}/trainer_output/completions")) == 2 for one in trials)
    assert len({one.last_result["val"]["sampling"] for one in trials}) == 1
    assert max(one.last_result["global_step"] for one in run(4, resume="AUTO")) == 4
    assert list(tmp_path.glob("final-4-*/*.safetensors")) and not raytrack.load(tmp_path / "sweep").verify()


@pytest.mark.slow
def test_a_sweep_with_nothing_to_validate_on_stops_at_once_and_resumes_when_mended(tmp_path):
    def train(config):
        from tests.integrations import tiny

        trainer = tiny.supervised(tmp_path / "output", max_steps=2)
        trainer.eval_dataset = trainer.eval_dataset if (tmp_path / "mended").exists() else None
        note(tmp_path / "started", config["i"])
        raytrack.integrations.transformers.fit(trainer)

    def run():
        scheduler = PassKHalvingScheduler(metric="eval_loss", mode="min", max_t=2, grace_period=1)
        return sweep(train, tmp_path, 3, scheduler=scheduler, max_concurrent_trials=1, resume="AUTO")

    with pytest.raises(Exception, match="nothing to validate on"):
        run()
    assert len(notes(tmp_path / "started")) == 1
    (tmp_path / "mended").touch()
    assert [one.status for one in run().trials] == ["TERMINATED"] * 3


@pytest.mark.slow
def test_trials_may_use_one_vllm_server_in_turn_but_not_at_once(tmp_path):
    def train(config):
        from tests.integrations import tiny

        def reward(completions, **_):
            while config["together"] and not (tmp_path / "over").exists():
                time.sleep(0.1)
            return tiny.says_yes(completions)

        trainer = tiny.reinforced(tmp_path / "output", reward, max_steps=1)
        trainer.args.use_vllm, trainer.args.vllm_mode = True, "server"  # The trainer itself still samples alone.
        raytrack.integrations.trl.fit(trainer)

    def run(together):
        config = {"i": ray.tune.grid_search([0, 1]), "together": together}
        return sweep(train, tmp_path / str(together), config=config, max_concurrent_trials=1 + together)

    assert [one.status for one in run(False).trials] == ["TERMINATED"] * 2
    try:
        with pytest.raises(Exception, match="to the one vLLM server"):
            run(True)
    finally:
        (tmp_path / "over").touch()


@pytest.mark.slow
def test_a_ray_train_script_reports_and_resumes_unchanged(tmp_path):
    def train(config):
        start, rank = 0, ray.train.get_context().get_world_rank()
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                start = int(Path(folder, "weights").read_text())
        for step in range(start + 1, 4):
            if step == 3 and first_time(tmp_path / f"failed{rank}"):
                raise RuntimeError("out of memory")
            Path(folder := tempfile.mkdtemp(dir=tmp_path), "weights").write_text(str(step))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
            mode = ray.train.CheckpointUploadMode.ASYNC if step == 2 else ray.train.CheckpointUploadMode.SYNC
            ray.train.report({"score": step}, checkpoint, checkpoint_upload_mode=mode)
            note(tmp_path / "log", step, os.path.exists(folder))
        refused = {"checkpoint_upload_fn": print, "validation": True, "checkpoint_upload_mode": type(mode).NO_UPLOAD}
        for name, value in refused.items():
            with pytest.raises(ValueError, match=name):
                ray.train.report({}, checkpoint, **{name: value})

    if not hasattr(ray.train, "ValidationTaskConfig"):
        pytest.skip("this Ray's report lacks some of these arguments")
    analysis = sweep(raytrack.as_trainable(train, ScalingConfig(num_workers=1)), tmp_path, max_failures=1)
    assert notes(tmp_path / "log") == [[1, True], [2, False], [3, True]]
    assert [one.score("score") for one in raytrack.load(analysis).checkpoints()] == [1, 2, 3]


@pytest.mark.slow
def test_rays_own_callbacks_and_dataset_shards_work_under_as_trainable(tmp_path):
    def train(config):
        from ray.train.huggingface import transformers
        from ray.train.lightning import RayTrainReportCallback

        from tests.integrations import tiny

        note(tmp_path / "rows", [row["id"] for row in ray.train.get_dataset_shard("train").iter_rows()])
        trainer, module, *data = tiny.lightning_run(tmp_path, callbacks=[RayTrainReportCallback()], max_epochs=2)
        trainer.fit(module, *data)
        trainer = tiny.supervised(tmp_path / "output", save_steps=4)
        trainer.add_callback(transformers.RayTrainReportCallback())
        trainer.train()

    trainable = raytrack.as_trainable(train, ScalingConfig(num_workers=1), datasets={"train": ray.data.range(4)})
    kept = raytrack.load(sweep(trainable, tmp_path, 1, [TrackingCallback()])).checkpoints()
    assert [(one.metrics["step"], os.listdir(one.path)) for one in kept] == [
        *((step, ["checkpoint.ckpt"]) for step in (3, 6)),
        *((step, ["checkpoint"]) for step in (4, 8)),
    ]
    assert sorted(notes(tmp_path / "rows")[0][0]) == [0, 1, 2, 3]
