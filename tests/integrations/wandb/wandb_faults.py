"""A script for test_wandb_faults.py. It has a process of its own, as how that ends is part of the test."""

import sys
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from raytrack.integrations.wandb import client
from raytrack.integrations.wandb.open_run import Subject
from raytrack.integrations.wandb.runs import Runs
from tests.integrations.wandb.wandb_server import WandbServer
from tests.loops import eventually
from tests.store.sweeps import local

root, server = Path(sys.argv[1]), WandbServer(down=True)
settings = {"base_url": server.url, "api_key": "0" * 40, "init_timeout": 1, "x_file_stream_transmit_interval": 0.2}
runs = Runs({"project": "tests", "group": "g", "mode": "online", "settings": client.SETTINGS | settings}, {}, {})
rows = [{"x": at} for at in range(300)]
server.deleted.add("before")
for name in ("sound", "before", "during"):
    runs.open(Subject(name, name, local(root / name), rows.copy), 2)
    runs.log(name, None, {}, {"lr": 0.1})
time.sleep(6)  # Well past init_timeout.
server.down = False
eventually(lambda: "during" in server.runs and server.runs["during"].rows)
server.delete("during")
count = 2
while len(server.runs) < 3:
    runs.log("during", count, rows[count], {})
    count += 1
    time.sleep(0.1)
(root / "saved").mkdir()
(root / "saved/weights").write_text("1")
runs.upload("sound", SimpleNamespace(path="t/checkpoint_000000", as_directory=lambda: nullcontext(str(root / "saved"))))
for name in ("sound", "before", "during"):
    runs.close(name, count, {}, False)
runs.join(lambda: 20, lambda: 40)
assert not runs.failed and server.artifacts == [{"weights": b"1"}]
assert sorted(run.name for run in server.runs.values()) == ["before", "during", "sound"]
for run in server.runs.values():
    assert [row["x"] for row in run.rows] == list(range(count)) and run.config["lr"] == {"value": 0.1}
