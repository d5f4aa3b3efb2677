"""The cost of a span on the host, of scoring, and, where there is a GPU, of timing a step on it. Needs no Ray."""

import timeit
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

import raytrack
from benchmarks.common import table, timed


def host_span():
    import codetiming

    timer, theirs = raytrack.Timer(device=False), codetiming.Timer("policy/rollout", logger=None)

    def ours():
        with timer("policy/rollout"):
            pass

    def fresh():
        with codetiming.Timer("policy/rollout", logger=None):
            pass

    def reused():
        with theirs:
            pass

    rounds = [[timeit.timeit(span, number=20_000) * 50 for span in (ours, fresh, reused)] for _ in range(25)]
    own, *peers = np.min(rounds, axis=0)
    return [
        [f"a host span, beside codetiming's {how}", f"{own:.2f} us", f"{peer:.2f} us", f"{own / peer:.2f}x", target]
        for how, peer, target in zip(("`with Timer(name)`", "with one object reused"), peers, ("0.7x", ""), strict=True)
    ]


def scoring():
    rng = np.random.default_rng(0)
    rewards, ids = rng.random(10**6) < 0.3, rng.permutation(10**6) // 8
    cases = {"in blocks": {"rollouts_per_prompt": 8}, "by shuffled string ids": {"prompt_ids": [f"p{i}" for i in ids]}}
    return [
        [
            f"score a million rollouts {how}",
            f"{timed(lambda o=options: raytrack.score_rollouts(rewards, k=[4, 8], **o)):.2f} s",
            "",
            "",
            "under 1 s",
        ]
        for how, options in cases.items()
    ]


@contextmanager
def synchronised(name):
    torch.cuda.synchronize()
    yield
    torch.cuda.synchronize()


def gpu_step():
    layer = torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 8).cuda().bfloat16()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(16, 512, 1024).cuda().bfloat16()
    timer = raytrack.Timer()

    def steps(span):
        for _ in range(50):
            with span("forward"):
                loss = model(batch).square().mean()
            with span("backward"):
                loss.backward()
            with span("update"):
                optimizer.step()
                optimizer.zero_grad()
            if span is timer:
                raytrack.session.report({}, timer=timer)
        torch.cuda.synchronize()

    rounds = [[timed(lambda span=span: steps(span)) for span in (nullcontext, timer, synchronised)] for _ in range(8)]
    none, ours, theirs = np.median(rounds[1:], axis=0)
    name = f"a {20 * none:.1f} ms step on {torch.cuda.get_device_name()}, beside synchronising"
    return [[name, f"{ours / none - 1:+.2%}", f"{theirs / none - 1:+.2%}", "", "under 1%"]]


def main():
    if torch.cuda.is_available():
        table(gpu_step())
    else:
        print("There is no GPU, so the step time on one is not measured.\n")
    table(host_span() + scoring())


if __name__ == "__main__":
    main()
