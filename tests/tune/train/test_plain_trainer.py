import time

import pytest

import raytrack
from raytrack import session
from tests.conftest import slow
from tests.loops import eventually, in_another_driver, note, notes, report, resumed_step


@pytest.mark.parametrize("v2", ["1", *slow("0")])
def test_a_plain_torch_trainer_reports_the_same_names_as_no_ray(tmp_path, cluster, v2):
    def train():
        import torch
        import torch.distributed as dist

        timer, rank = raytrack.Timer(), dist.get_rank() if dist.is_initialized() else 0
        timer.record("rollout", [1, 1, 4][rank])
        if dist.is_initialized():
            dist.barrier()
        if rank == 1:  # The others then spend the longest in the span, only because they wait for this one.
            eventually(lambda: len(list(tmp_path.glob("in_span_*"))) == 2)
            time.sleep(2)
        with timer("backward"):
            if dist.is_initialized():
                (tmp_path / f"in_span_{rank}").touch()
                dist.all_reduce(torch.ones(1))
        sent = report(7, {"loss": torch.tensor(0.5)}, save=rank == 0, timer=timer)
        if dist.is_initialized():
            with pytest.raises(ValueError, match="only copy could be lost"):
                report(8, {}, move=True)
        if rank == 0:
            note(tmp_path / "sent", sent, session.get_checkpoint() and resumed_step())

    def fit():
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        scaling = ScalingConfig(num_workers=3, resources_per_worker={"CPU": 0.3})
        result = TorchTrainer(train, scaling_config=scaling, run_config=RunConfig("run", str(tmp_path))).fit()
        assert result.checkpoint and result.metrics["timing/rollout/max"] == 4

    train()
    assert in_another_driver(fit, {"RAY_TRAIN_V2_ENABLED": v2}).wait(200) == 0
    (alone, _), (ranks, step) = notes(tmp_path / "sent")
    assert (alone.keys(), step) == (ranks.keys(), 7)
    assert [ranks[f"timing/rollout/{leaf}"] for leaf in ("mean", "max", "slowest_rank")] == [2, 4, 2]
    assert ranks["timing/backward/slowest_rank"] is None
