"""Run the Python blocks of each page in order, as one script, and its ``raytrack`` commands on what that left."""

import re
import shlex

import pytest
from click.testing import CliRunner

import raytrack
from raytrack.cli import main
from tests.conftest import ROOT

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "__main__"})
    for command in re.findall(r"^raytrack (?!demo)(.*)", "\n".join(blocks(page, "sh")), re.MULTILINE):
        result = CliRunner().invoke(main, shlex.split(command, comments=True))
        assert result.exit_code == 0, (command, result.output)


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in raytrack.__all__ if f"`{name}" not in text] == []
