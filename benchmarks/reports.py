"""How long a report without a checkpoint blocks each of two gloo workers, beside ``ray.train.report``.

The ranks meet at a barrier first, so that waiting for each other is left out.
"""

import tempfile
from pathlib import Path
from statistics import median

import ray
import torch.distributed as dist
from ray import tune
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import raytrack
from benchmarks.common import start_ray, table, timed


def train(config):
    timer, metrics, times = raytrack.Timer(1000), {f"m{at}": 0.5 for at in range(10)}, []
    for _ in range(300 if config["tracked"] else 8):
        timer.record("step", 0.1)
        dist.barrier()
        times.append(
            timed(
                lambda: (
                    raytrack.session.report(metrics, timer=timer) if config["tracked"] else ray.train.report(metrics)
                )
            )
        )
    Path(config["root"], f"{config['tracked']}-{dist.get_rank()}.ms").write_text(str(1000 * median(times)))


def main():
    start_ray()
    with tempfile.TemporaryDirectory() as root:
        scaling = ScalingConfig(num_workers=2)
        trainable, callbacks = raytrack.as_trainable(train, scaling), [raytrack.TrackingCallback()]
        tune.run(trainable, config={"tracked": True, "root": root}, storage_path=root, callbacks=callbacks, verbose=0)
        config = {"tracked": False, "root": root}
        TorchTrainer(
            train, train_loop_config=config, scaling_config=scaling, run_config=RunConfig(storage_path=root)
        ).fit()
        ours, theirs = (
            max(float(file.read_text()) for file in Path(root).glob(f"{side}-*.ms")) for side in (True, False)
        )
    table([["a worker's report, median on the slower rank", f"{ours:.1f} ms", f"{theirs:,.0f} ms", ""]])


if __name__ == "__main__":
    main()
