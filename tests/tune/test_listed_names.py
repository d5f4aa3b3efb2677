"""Every private name of Ray's that the source uses is in ``_ray``'s list. Ray is not started."""

import ast
import re
from importlib import import_module
from inspect import signature

import pytest
from ray import tune

from raytrack import _ray
from tests.conftest import ROOT

pytestmark = pytest.mark.ray

IMPORTS_RAY = re.compile(r"^\s*(?:from|import) (?:ray|raytrack\._ray)\b", re.MULTILINE)
NOT_RAYS = {"_current_frames", "_exit"}  # Python's own.


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*|__ray_\w+", name))


def is_private_module(module):
    package, *parts = module.split(".")
    return package == "ray" and any(part.startswith("_") or part in ("impl", "generated") for part in parts)


def imported(node):
    if isinstance(node, ast.Import):
        return [alias.name.rpartition(".")[2] for alias in node.names if is_private_module(alias.name)]
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "ray":
        return [alias.name for alias in node.names if is_private_module(f"{node.module}.{alias.name}")]
    return []


def accessed(node):
    """The private attribute that this node takes from another object, or the local variable of ``tune.run``'s."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
        return filter(is_private, [node.attr])
    code = ""
    if isinstance(node, ast.Call | ast.Subscript):
        code = ast.unparse(node)
    if match := re.match(r"(?:get|set|has)attr\(.*?, '(\w+)'", code):
        return filter(is_private, [match[1]])
    if match := re.match(r"[\w.]+\.arguments(?:\[|\.get\()'(\w+)'", code):
        return {match[1]} - set(signature(tune.run).parameters)
    return []


def overridden(module):
    """The private names that the module's classes have in place of their base's in Ray."""
    for value in vars(module).values():
        if isinstance(value, type) and value.__module__ == module.__name__:
            bases = [base for base in value.__mro__ if base.__module__.startswith("ray.")]
            names = filter(is_private, vars(value).keys() - {"_abc_impl"})
            yield from (name for name in names if any(name in vars(base) for base in bases))


def private_names_in(source, holds_rays_objects=True):
    names = set()
    for node in ast.walk(ast.parse(source)):
        names.update(imported(node))
        if holds_rays_objects:
            names.update(accessed(node))
    return names - NOT_RAYS


def test_each_way_of_using_a_private_name_is_found():
    source = """
from ray.air._internal.util import Thing
from ray.tune.search.basic_variant import _Iterator, Public
trial._field, self._ours, getattr(trial, "_asked", None), actor.__ray_call__
run.arguments["runner"], run.arguments.get("metric")
"""
    assert private_names_in(source) == {"Thing", "_Iterator", "_field", "_asked", "__ray_call__", "runner"}


def test_every_private_name_in_use_is_listed():
    listed = set(re.findall(r"\w+", " ".join(_ray.entries())))
    unlisted = {}
    for file in ROOT.glob("raytrack/**/*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        source = file.read_text()
        # A private attribute in any other file is torch's, W&B's or a trainer's.
        holds_rays_objects = parts[1] in ("_ray", "tune") or (
            parts[1] in ("rehearsal", "command") and IMPORTS_RAY.search(source)
        )
        names = private_names_in(source, holds_rays_objects)
        if holds_rays_objects:
            names.update(overridden(import_module(".".join(parts).removesuffix(".__init__"))))
        unlisted |= dict.fromkeys(names - listed, "/".join(parts))
    assert not unlisted, f"Use a public name, or list these in raytrack/_ray/__init__.py: {unlisted}"
