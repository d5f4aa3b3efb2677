"""Python runs this as it starts. It imports no library, but changes a trainer when the program imports one."""

import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_METHODS = json.loads(os.environ.get("RAYTRACK_TRAINER", "{}")).get("methods", {})


def _take_over(module: Any, path: str, function: str) -> None:
    """``function`` is in ``takeover.py``."""
    kind, _, name = path.rpartition(".")
    owner = getattr(module, kind) if kind else module
    method = getattr(owner, name)

    @functools.wraps(method)
    def ours(*arguments: Any, **options: Any) -> Any:
        from raytrack.command import takeover

        return getattr(takeover, function)(method, *arguments, **options)

    setattr(owner, name, ours)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in _METHODS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                _take_over(module, *_METHODS[name])

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Finder())

# This file hides the installation's own of the same name, which must still run.
_elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
