import doctest
import importlib
import subprocess
import sys

import pytest

import raytrack


def test_the_core_loads_neither_ray_nor_torch_nor_wandb():
    code = (
        "import raytrack, sys; raytrack.load; raytrack.score_rollouts;"
        "raytrack.session.report({'a': 1}, timer=raytrack.Timer(3));"
        "print(sorted({'ray', 'torch', 'wandb'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.ray
def test_every_public_name_resolves():
    assert all(getattr(raytrack, name) for name in raytrack.__all__)


@pytest.mark.parametrize(
    "module", ["metrics.lookup", "passk.estimators", "passk.scoring", "reduce", "timing.timer", "timing.estimator"]
)
def test_docstring_examples_run(module):
    outcome = doctest.testmod(importlib.import_module(f"raytrack.{module}"))
    assert outcome.attempted and not outcome.failed
