"""The reward of ``pretrained.py``'s project. ``trl`` imports it, so it can also time the trainer from inside."""

import atexit
import json
import os
import time

import psutil
import transformers.trainer


def has_the_sum(completions, answer, **columns):
    return [float(right in completion) for completion, right in zip(completions, answer, strict=True)]


def mark(event, at=None, **details):
    line = {"event": event, "at": at or time.time(), **details}
    with open("marks.jsonl", "a") as marks:
        marks.write(json.dumps(line) + "\n")


class Marks(transformers.TrainerCallback):
    def on_init_end(self, args, state, control, **others):
        raylet = os.environ.get("RAY_RAYLET_PID")
        launcher = psutil.Process().parent()  # The ``trl`` command trains in a child.
        mark("command began", launcher.create_time(), rate=args.learning_rate, raylet=raylet)
        mark("trainer made")
        atexit.register(mark, "exited")

    def on_train_begin(self, args, state, control, **others):
        mark("training began")

    def on_step_end(self, args, state, control, **others):
        mark("stepped", step=state.global_step)

    def on_evaluate(self, args, state, control, **others):
        mark("validated")

    def on_save(self, args, state, control, **others):
        mark("saved")


transformers.trainer.DEFAULT_CALLBACKS.append(Marks)
