"""A real S3 server on this machine, behind a relay that counts requests, delays them, or cuts them off.

It needs SeaweedFS's ``weed`` on the path: ``micromamba create -n s3 -c conda-forge seaweedfs``.
``python -m benchmarks.seaweed COMMAND...`` runs a command with ``{}`` replaced by a URI on such a server.
"""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pyarrow.fs import FileSystem

_REQUEST = re.compile(rb"^(GET|PUT|HEAD|POST|DELETE) (/\S*) HTTP/1\.1\r\n")
MISSING = "There is no SeaweedFS (weed) on the path, so the runs on S3 are skipped."


def available():
    return shutil.which("weed") is not None


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _uri(path, port):
    query = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
    return f"s3://key:secret@bucket/{path}?{query}&allow_bucket_creation=true"


class Relay:
    def __init__(self, port):
        self.requests, self.latency, self.down = [], 0.0, False
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def uri(self, path):
        return _uri(path, self._listener.getsockname()[1])

    def direct_uri(self, path):
        """Past the relay, which is slow for gigabytes."""
        return _uri(path, self._port)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            with contextlib.suppress(OSError):
                server = socket.create_connection(("127.0.0.1", self._port))
                for pair in ((client, server), (server, client)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 20)) and not self.down:
                if request := _REQUEST.match(data):
                    self.requests.append(b" ".join(request.groups()).decode())
                    time.sleep(self.latency)
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


@contextlib.contextmanager
def server():
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "user", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        options = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json", "-volume.max=100"]
        options += [
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["weed", "server", *options], cwd=folder, **quiet) as weed:
            try:
                yield _ready(Relay(ports["s3.port"]), ports["s3.port"])
            finally:
                weed.kill()


def _ready(relay, port):
    filesystem, path = FileSystem.from_uri(relay.uri("ready"))
    for _ in range(120):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            filesystem.create_dir(path)
            with filesystem.open_output_stream(f"{path}/file") as stream:
                stream.write(b"x")
            return relay
        time.sleep(0.5)
    raise TimeoutError("SeaweedFS did not start")


if __name__ == "__main__":
    with server() as s3:
        sys.exit(subprocess.call([word.replace("{}", s3.uri("runs")) for word in sys.argv[1:]]))
