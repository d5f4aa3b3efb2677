"""The reward for ``trl grpo``, and the place where its faults are made."""

import argparse

import faults

LAST_GOOD_STEP = 6

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--learning_rate", type=float)
learning_rate = parser.parse_known_args()[0].learning_rate
faults.at_start(learning_rate)


def agrees(completions, split, trainer_state, **columns):
    """The validation always wants "yes". Training soon turns to "no", so that the last model is not the best."""
    wanted = "yes"
    if split[0] == "train":
        step = trainer_state.global_step + 1
        faults.before_step(learning_rate, step)
        if step > LAST_GOOD_STEP:
            wanted = "no"
    return [float(completion == wanted) for completion in completions]
