"""What spans and a report add to a step on a GPU. ``benchmarks.gpu`` runs it. Needs no Ray."""

import timeit
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

import raytrack
from benchmarks.common import table, timed
from raytrack import reduce, session


def device_span():
    """Rounds are short, so that no event is read inside one. Reading is shown apart, as it happens in the report."""
    timer, stream, runs = raytrack.Timer(), torch.cuda.current_stream(), 50
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def ours():
        with timer("forward"):
            pass

    def bare():
        start.record(stream)
        end.record(stream)

    rounds = []
    for _ in range(200):
        costs = [timeit.timeit(span, number=runs) for span in (ours, bare)]
        torch.cuda.synchronize()
        rounds.append([*costs, timed(timer.collect)])
    own, peer, read = np.median(rounds, axis=0) / runs * 1e6
    return [
        [
            f"{what}, beside two bare `Event.record` calls",
            f"{cost:.1f} us",
            f"{peer:.1f} us",
            f"{cost / peer:.1f}x",
        ]
        for what, cost in (("a device span", own), ("the same with its reading", own + read))
    ]


def synchronise():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@contextmanager
def synchronised(name):
    synchronise()
    yield
    synchronise()


class Training:
    """Steps of a transformer, each with a loss and a token count that live on the device."""

    def __init__(self, device, layers, width, length):
        layer = torch.nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True)
        self.model = torch.nn.TransformerEncoder(layer, layers).to(device, torch.bfloat16)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.batch = torch.randn(16, length, width).to(device, torch.bfloat16)
        self.mask = torch.ones(16, length, dtype=torch.bool, device=device)

    def step(self, span):
        with span("forward"):
            loss = self.model(self.batch).square().mean()
        with span("backward"):
            loss.backward()
        with span("update"):
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss, self.mask.sum()

    def bare(self, steps):
        for _ in range(steps):
            self.step(nullcontext)

    def reporting(self, steps, wait=False):
        timer = raytrack.Timer(steps)
        for step in range(1, steps + 1):
            loss, tokens = self.step(timer)
            timer.count("tokens", tokens)
            session.report({"loss": reduce.mean(loss)}, timer=timer, wait=wait, final=step == steps)

    def waiting(self, steps):
        self.reporting(steps, wait=True)

    def synchronising(self, steps):
        for _ in range(steps):
            loss, tokens = self.step(synchronised)
            loss.item(), tokens.item()


def step_seconds(loop, steps):
    synchronise()
    return timed(lambda: (loop(steps), synchronise())) / steps


def step_costs(kind, seconds, *, width, length, device="cuda", steps=50, rounds=15):
    """The model is made as deep as gives a step of about ``seconds`` on this device."""
    trial = Training(device, 4, width, length)
    layers = max(1, round(4 * seconds / min(step_seconds(trial.bare, steps) for _ in range(2))))
    training = Training(device, layers, width, length)
    loops = training.bare, training.reporting, training.waiting, training.synchronising
    times = np.array([[step_seconds(loop, steps) for loop in loops] for _ in range(1 + rounds)])[1:]
    # Each round is compared with its own bare loop, so that a drift in clock speed cancels.
    low, middle, high = np.percentile(times[:, 1:] / times[:, :1] - 1, [25, 50, 75], axis=0)
    added = [f"{m:+.1%} ({a:+.1%} to {b:+.1%})" for a, m, b in zip(low, middle, high, strict=True)]
    return [kind, f"{1000 * np.median(times[:, 0]):.1f} ms", *added]


def main():
    print(f"On {torch.cuda.get_device_name()}, with torch {torch.__version__}. Medians, with their quartiles.\n")
    rows = [
        step_costs("bound by the GPU", 0.020, width=1024, length=512),
        step_costs("bound by launches", 0.009, width=64, length=8),
    ]
    table(rows, ("step", "no instrumentation", "`wait=False`", "`wait=True`", "synchronising"))
    table(device_span())


if __name__ == "__main__":
    main()
