"""The one line that says why an attempt failed, from output as real programs, launchers and libraries print it."""

import pytest

from raytrack.engine import causes
from raytrack.engine.causes import Weight

TRAINING = "".join(f"{{'loss': 0.{step}, 'epoch': 0.{step}}}\n" for step in range(40))
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
FIGURES = " GPU 0 has a total capacity of 79.15 GiB of which 1.06 GiB is free. Process 4411 has 78.08 GiB in use."
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4711"
FROM = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"


def raised(error, prefix=""):
    text = f'Traceback (most recent call last):\n  File "/code/train.py", line 9, in main\n    step()\n{error}'
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def torchrun(rank, code=1, traceback="To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html"):
    return (
        "W0101 00:00:01.0 7 torch/distributed/elastic/multiprocessing/api.py:9] Sending process 8 closing signal\n"
        f"E0101 00:00:02.0 7 torch/distributed/elastic/multiprocessing/api.py:8] failed (exitcode: {code})\n"
        + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "====\ntrain.py FAILED\n----\nFailures:\n[1]:\n  rank      : 7 (local_rank: 7)\n"
        "  traceback : Signal 15 (SIGTERM) received by PID 8\n----\nRoot Cause (first observed failure):\n[0]:\n"
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 9)\n  traceback : {traceback}\n====\n"
    )


CASES = {
    "after training": (TRAINING + raised(OUT_OF_MEMORY + FIGURES), OUT_OF_MEMORY),
    "printed, not raised": (TRAINING + "CUDA out of memory\n", "CUDA out of memory"),
    "a name of the user's": (raised("__main__.Diverged: at 3"), "__main__.Diverged: at 3"),
    "no message": (raised("AssertionError"), "AssertionError"),
    "on the next line": (raised("ImportError: \nIt needs peft."), "ImportError: It needs peft."),
    "amid a progress bar": (
        "\r 10%|#| 1/9 [1it/s]\r 20%|##| 2/9 [1it/s]" + raised("KeyError: 'x'") + "\r 20%|##| 2/9 [1it/s]\n",
        "KeyError: 'x'",
    ),
    "before W&B's summary": (raised("KeyError: 'x'") + "wandb: loss 0.5\n" * 30, "KeyError: 'x'"),
    "ranks that lost it": (
        raised("ValueError: bad", "[rank1]: ") + raised(LOST_PEER, "[rank0]: ") + torchrun(0),
        "ValueError: bad",
    ),
    "the first of two ranks": (
        raised("ValueError: bad", "[rank1]: ") + raised("OSError: later", "[rank0]: ") + torchrun(1),
        "ValueError: bad",
    ),
    "ranks that went on": (raised("ValueError: bad", "[rank1]: ") + TRAINING + torchrun(1), "ValueError: bad"),
    "a killed rank": (
        raised(LOST_PEER, "[rank0]: ") + torchrun(1, -9, "Signal 9 (SIGKILL) received by PID 9"),
        f"One of its processes was ended by SIGKILL. {causes.KILLED}",
    ),
    "a killed child of a shell": (
        TRAINING + "run.sh: line 3:  4711 Killed                  python train.py\n",
        f"One of its processes was ended by SIGKILL. {causes.KILLED}",
    ),
    "under accelerate": (
        raised("ValueError: bad") + raised("subprocess.CalledProcessError: Command '[]' returned 1."),
        "ValueError: bad",
    ),
    "raised from": (
        raised("KeyError: 'a'") + FROM + raised("RuntimeError: no data"),
        "RuntimeError: no data (caused by KeyError: 'a')",
    ),
    "a failed clean-up": (
        raised(OUT_OF_MEMORY + FIGURES) + DURING + raised("OSError: closed"),
        f"OSError: closed (while handling {OUT_OF_MEMORY})",
    ),
    "at exit": (raised("ValueError: bad") + "Exception ignored in: <x>\n" + raised("TypeError: no"), "ValueError: bad"),
    "vLLM's engine": (
        raised("ValueError: no KV cache", "(EngineCore_DP0 pid=7) ERROR 01-01 00:00:00 [core.py:7] ")
        + raised("RuntimeError: Engine core initialization failed. See root cause above."),
        "ValueError: no KV cache",
    ),
    "verl's actor": (
        raised("ray.exceptions.RayTaskError(KeyError): \x1b[36mray::Runner.run()\x1b[39m (pid=7)")
        + "  File \"/verl/main.py\", line 1, in run\n    x()\nKeyError: 'k'\n\nSet the environment variable HYDRA_\n"
        + "\x1b[36m(Runner pid=7)\x1b[0m step:3 - loss:0.1\n" * 5,
        "KeyError: 'k'",
    ),
    "a CUDA assertion": (
        raised("RuntimeError: CUDA error: device-side assert triggered\nCUDA kernel errors might be reported later")
        + "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: again\n",
        "RuntimeError: CUDA error: device-side assert triggered",
    ),
    "NCCL's last error": (
        raised("DistBackendError: NCCL error in: a.cpp:7\nncclSystemError: failed.\nLast error:\nNo shared memory"),
        "DistBackendError: NCCL error in: a.cpp:7. No shared memory",
    ),
    "NCCL's watchdog": (
        "[rank0]:[E101 ProcessGroupNCCL.cpp:6] [Rank 0] Watchdog caught collective operation timeout: ALLREDUCE\n"
        + torchrun(0, -6, "Signal 6 (SIGABRT) received by PID 9"),
        "Watchdog caught collective operation timeout: ALLREDUCE",
    ),
    "bash": ("run.sh: line 2: pyhton: command not found\n", "run.sh: line 2: pyhton: command not found"),
    "dash": ("run.sh: 2: pyhton: not found\n", "run.sh: 2: pyhton: not found"),
    "argparse": (
        "usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --lr=1\n" + torchrun(0, 2),
        "train.py: error: unrecognized arguments: --lr=1",
    ),
    "no script": ("python: can't open file 'a.py': [Errno 2]\n", "python: can't open file 'a.py': [Errno 2]"),
    "sys.exit": (TRAINING + "the rate is too high\n" + torchrun(0), "Its last line: the rate is too high"),
    "sys.exit, and a rank that lost it": (
        TRAINING + "the rate is too high\n" + raised(LOST_PEER, "[rank0]: ") + torchrun(1),
        "Its last line: the rate is too high",
    ),
    "sys.exit, and then an abort": (
        "the rate is too high\nterminate called without an active exception\n"
        + torchrun(1, -6, "Signal 6 (SIGABRT) received by PID 9"),
        "One of its processes was ended by SIGABRT. Its last line: the rate is too high",
    ),
    "an error that was handled": (
        raised("ValueError: unparsed") + TRAINING + "giving up\n",
        "Its last line: giving up. An earlier error: ValueError: unparsed",
    ),
    "nothing but training": (TRAINING, ""),
}


@pytest.mark.parametrize(("output", "cause"), CASES.values(), ids=CASES)
def test_the_cause_is_found_in_a_programs_output(output, cause):
    assert causes.in_output(output).text == cause


def test_a_node_that_only_lost_its_peer_weighs_less_than_the_one_that_failed():
    weights = [causes.in_output(raised(error)).weight for error in (LOST_PEER, OUT_OF_MEMORY)]
    assert weights == [Weight.ECHO, Weight.OWN]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (raised("ValueError: two\nlines"), "ValueError: two lines"),
        (raised(OUT_OF_MEMORY + FIGURES), OUT_OF_MEMORY),
        (raised("KeyError: 'a'") + FROM + raised("OSError: b"), "OSError: b (caused by KeyError: 'a')"),
        (raised("ValueError: bad") + "[Rank 0]\n" + raised(LOST_PEER), "ValueError: bad"),
        (raised("ValueError: s3://me:hunter22@bucket"), "ValueError: s3://me:***@bucket"),
        (raised("a.ProgramFailed: The program exited with code 3."), "The program exited with code 3."),
        (raised("a.ProgramFailed: /t/output_1.log ends with:\n    KeyError: 1\nIt ended."), "It ended."),
        ("The actor died.\n\tactor_id: 9fe1\n\tpid: 77\nIt was killed.\n", "The actor died. It was killed."),
    ],
)
def test_rays_account_of_an_error_becomes_one_line(text, cause):
    assert causes.of_error(text) == cause


def test_errors_are_the_same_apart_from_their_sizes_ids_and_temporary_names():
    same = [
        ("Tried to allocate 2.00 GiB.", "Tried to allocate 512.00 MiB."),
        ("No file /tmp/raytrack-abcdefgh/a at 0x7f3a", "No file /tmp/raytrack-k_9xyzzy/a at 0x55bc"),
        ("No file /runs/t_00001_lr=0.1/a", "No file /runs/t_00002_lr=0.03/a"),
    ]
    different = [("exited with code 1.", "exited with code 3."), ("KeyError: 'layer1'", "KeyError: 'layer2'")]
    assert all(causes.kind_of(first) == causes.kind_of(second) for first, second in same)
    assert all(causes.kind_of(first) != causes.kind_of(second) for first, second in different)
