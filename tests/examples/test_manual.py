"""Run the Python blocks of each page in order, as one script, and its ``raytrack`` commands on what that left."""

import ast
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import raytrack
from raytrack.cli import main
from tests.conftest import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"
# The tutorial and the page on RLlib each have a test of their own, and the page on results reads the loop's sweep.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() and page.stem not in ("tutorial", "rllib", "results")
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_code(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), names := {"__name__": "__main__"})
    return names


def run_commands(page, but="demo|sweep|sync"):
    for command in re.findall(rf"^raytrack (?!{but})(.*)", "\n".join(blocks(page, "sh")), re.MULTILINE):
        result = CliRunner().invoke(main, shlex.split(command, comments=True))
        assert result.exit_code == 0, (command, result.output)


def write_the_tiny_project(folder):
    pytest.importorskip("trl")
    runpy.run_path(str(ROOT / "examples/tiny_project.py"))["write"](folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.stem == "trainers":
        write_the_tiny_project(tmp_path)
    run_code(page)
    run_commands(page)
    if page.stem == "loop":
        assert run_code(ROOT / "docs/results.md")["best"].config == {"lr": 0.01}
        run_commands(ROOT / "docs/results.md")


@pytest.mark.slow
def test_the_tutorial_sweeps_trls_command_and_the_model_learns(tmp_path, own_cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    write_the_tiny_project(tmp_path)
    Path("sweep.yaml").write_text(*blocks(TUTORIAL, "yaml"))
    run_commands(TUTORIAL, but=".*s3://")
    best = raytrack.load("results/sweep").best("val/pass_k")
    assert best.config["learning_rate"] > 1e-5 and best.score("val/pass_k") > 0.6
    exported = run_code(TUTORIAL)["generate"].model
    trained = type(exported).from_pretrained(best.path)
    assert all(map(torch.equal, exported.parameters(), trained.parameters()))
    command = f"trl grpo --config grpo.yaml --learning_rate={best.config['learning_rate']}\n"
    assert blocks(Path("sweep-model/README.md"), "sh") == [command]


@pytest.mark.ray
def test_the_api_page_is_current_and_has_every_public_name():
    pytest.importorskip("lightning")
    text = (ROOT / "docs/api.md").read_text()
    assert text == runpy.run_path(str(ROOT / "docs/make_api.py"))["page"](), "run `make docs`"
    assert [name for name in raytrack.__all__ if f"### `{name}" not in text] == []


def test_each_message_on_the_errors_page_is_in_the_source():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("raytrack/**/*.py"))
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    source = "\n".join(text for text in texts if isinstance(text, str))
    quoted = re.findall(
        r'"(.+?)"', "\n".join(re.findall(r'^\| (".*?) \|', (ROOT / "docs/errors.md").read_text(), re.M))
    )
    assert len(quoted) > 40 and [text for text in quoted if text not in source] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}
            assert not anchor or anchor in anchors, (page.name, path, anchor)
