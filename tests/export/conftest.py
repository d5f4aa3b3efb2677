import pytest


@pytest.fixture(autouse=True)
def in_a_project(local_only, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
