"""Python runs this as it starts. It imports no library, but changes W&B or a trainer when the program imports one."""

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

# By module: each name in it that is taken over, and the function of ours that is called in its place.
_HOOKS = json.loads(os.environ.get("RAYTRACK_HOOKS", "{}"))
_PACKAGE = os.path.normpath(os.path.join(os.path.dirname(__file__), "..", "..", ".."))


def _take_over(module: Any, path: str, replacement: str) -> None:
    kind, _, name = path.rpartition(".")
    owner = getattr(module, kind) if kind else module
    method = getattr(owner, name)

    @functools.wraps(method)
    def ours(*arguments: Any, **options: Any) -> Any:
        _import_raytrack()
        home, _, function = replacement.rpartition(".")
        return getattr(importlib.import_module(home), function)(method, *arguments, **options)

    setattr(owner, name, ours)


@functools.lru_cache(maxsize=None)  # noqa: UP033 (The program's Python may be older than ours.)
def _import_raytrack() -> None:
    """Import it by its path, as the program's environment need not have it.

    A program that has imported raytrack itself may call ``session.report``, so its W&B rows are held.
    """
    if "raytrack" in sys.modules:
        importlib.import_module("raytrack.inside.wandb_rows").current().are_held = True
        return
    spec: Any = importlib.util.spec_from_file_location("raytrack", os.path.join(_PACKAGE, "__init__.py"))
    sys.modules["raytrack"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["raytrack"])


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                vars(spec.loader).pop("get_code", None)
                execute(module)
                for path, replacement in _HOOKS[name].items():
                    _take_over(module, path, replacement)

            spec.loader.exec_module = exec_module
            if name == "deepspeed.launcher.runner":  # ``python -m`` would run a copy of it, without the hook.
                spec.loader.get_code = lambda _: compile(f"from {name} import main; main()", spec.origin, "exec")
        return spec


def _offer_stacks(scratch: str) -> None:
    """Let the keeper get this process's stacks if the program hangs. It finds the module by this name."""
    spec: Any = importlib.util.spec_from_file_location("raytrack_stacks", os.path.join(_PACKAGE, "inside", "stacks.py"))
    stacks = sys.modules["raytrack_stacks"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(stacks)
    stacks.register(os.path.join(scratch, "stacks"))


if "RAYTRACK_SCRATCH" in os.environ:
    _offer_stacks(os.environ["RAYTRACK_SCRATCH"])
importlib.import_module("raytrack_gpus").confine_this_process()
sys.meta_path.insert(0, _Finder())

# This file hides the installation's own of the same name, which must still run.
_elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)
if _hidden and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
