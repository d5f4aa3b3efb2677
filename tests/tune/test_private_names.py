"""raytrack's list of Ray's private names is whole, and a release's pickles still open. Ray is not started."""

import ast
import pickle
import re
from types import SimpleNamespace

import pytest
from ray.tune.execution.tune_controller import TuneController
from ray.tune.schedulers import PopulationBasedTraining

import raytrack
from raytrack import _ray
from raytrack.tune.clones import Clones
from tests.conftest import ROOT

pytestmark = pytest.mark.ray


def private_names(folder):
    """Those that its files read of other objects, or import."""
    for file in ROOT.glob(f"raytrack/{folder}/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
                names = [node.attr]
            else:
                is_rays = isinstance(node, ast.ImportFrom) and node.module.startswith("ray.")
                names = [one.name for one in node.names] if is_rays else []
            yield from (name for name in names if re.fullmatch(r"_[A-Za-z]\w*[^_]", name))


def test_this_ray_has_every_name_and_every_name_in_use_is_listed():
    assert [name for name in map(_ray.lacking, _ray.FEATURES) if name] == []
    assert set(private_names("_ray")) <= set(re.findall(r"\w+", str(_ray.FEATURES)))
    assert set(private_names("tune")) == {"_current_frames"}  # Python's own.


def test_a_missing_name_costs_only_its_own_feature(monkeypatch):
    monkeypatch.delattr(TuneController, "_cleanup_cached_actors")
    assert [feature for feature in _ray.FEATURES if _ray.lacking(feature)] == ["reuse_actors"]
    with pytest.raises(RuntimeError, match=rf"reuse_actors.*_cleanup_cached_actors, which Ray {_ray.ray.__version__}"):
        _ray.require("reuse_actors")


def test_pbt_is_refused_where_its_offers_cannot_be_seen(monkeypatch):
    pbt = PopulationBasedTraining(hyperparam_mutations={"lr": [1, 2]})
    monkeypatch.setattr(PopulationBasedTraining, "__init__", lambda self: setattr(self, "_renamed", {}))
    with pytest.raises(RuntimeError, match="_trial_state"):
        Clones(SimpleNamespace(scheduler=pbt))


def test_a_newer_ray_is_warned_of_once(monkeypatch, said):
    monkeypatch.setattr(_ray, "_once", type(_ray._once)())
    for version in ("2.61.3", "2.100.0", "3.0.0.dev0"):
        monkeypatch.setattr(_ray.ray, "__version__", version)
        _ray.warn_if_untested()
    assert ["2.100.0" in message for message in said("tested up to")] == [True]


@pytest.mark.parametrize("release", ["format1", "format2", "format3"])
def test_what_a_release_pickled_in_its_tuner_opens(release):
    stopping, halving, callback, wandb, *plan = pickle.loads(
        (ROOT / f"tests/store/fixtures/{release}.pkl").read_bytes()
    )
    assert isinstance(callback, raytrack.TrackingCallback) and isinstance(wandb, raytrack.WandbCallback)
    assert stopping.objective.metric == "val/pass_k" and halving.describe()["rungs"] == [1, 3]
    assert all(one.scheduler.plan().at[:2] == (2, 6) for one in plan)


def test_what_a_release_pickled_for_a_sweep_file_opens():
    searcher, space = pickle.loads((ROOT / "tests/store/fixtures/format3_command.pkl").read_bytes())
    assert 0 <= searcher.next_after({})["lr"] <= 1 and 0 <= space["lr"].sample() <= 1
