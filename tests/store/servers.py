"""A server on this machine for each cloud's store, and pyarrow's real client for it.

Every client is given its key, or told that it needs none, so that it never asks a cloud's metadata service for one.
``python -m tests.store.servers s3|gcs COMMAND...`` runs a command with ``{}`` replaced by a URI on such a server.
"""

import base64
import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pyarrow.fs

from benchmarks.seaweed import free_ports
from raytrack.store.folder import Folder

# `make setup` puts the programs in the environment.
_PATH = os.pathsep.join([f"{sys.prefix}/s3/bin", f"{sys.prefix}/azure/node_modules/.bin", os.environ["PATH"]])
_ACCOUNT, _KEY = "account", base64.b64encode(b"secret").decode()
_START_SECONDS = 60


class Absent(Exception):
    """A server or its client is not installed."""


class Server(NamedTuple):
    bucket: Folder
    uri: str | None = None  # With {} for a path in the bucket.


def _program(name):
    if (found := shutil.which(name, path=_PATH)) is None:
        raise Absent(f"{name} is not installed; `make setup` installs it where it finds micromamba and npm")
    return found


def _module(name):
    if importlib.util.find_spec(name) is None:
        raise Absent(f"{name} is not installed; `make setup` installs it")
    return name


def _at(uri):
    return Server(Folder(pyarrow.fs.FileSystem.from_uri(uri.format(""))[0], "bucket"), uri)


@contextlib.contextmanager
def _running(command, port, connect, files=None, **variables):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, env=os.environ | variables, **quiet) as process:
            try:
                yield _ready(process, port, connect)
            finally:
                process.kill()


def _ready(process, port, connect):
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            server = connect()
            server.bucket.filesystem.create_dir("bucket")
            server.bucket.write("ready", b"x")
            return server
        except OSError as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise TimeoutError(f"{process.args} did not start") from error
            time.sleep(0.1)


def s3():
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "user", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    command = [_program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-volume.max=100"]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    query = f"scheme=http&endpoint_override=127.0.0.1:{ports['s3.port']}&region=us-east-1&allow_bucket_creation=true"
    uri, files = f"s3://key:secret@bucket/{{}}?{query}", {"s3.json": json.dumps({"identities": [user]})}
    return _running(command, ports["s3.port"], lambda: _at(uri), files)


def gcs():
    [port] = free_ports(1)
    command = [sys.executable, "-m", _module("gcp_storage_emulator"), "start", "--quiet", "--in-memory"]
    command += ["--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket"]
    uri = f"gs://anonymous@bucket/{{}}?scheme=http&endpoint_override=127.0.0.1:{port}&retry_limit_seconds=5"
    return _running(command, port, lambda: _at(uri))


def _azurite(client):
    [port] = free_ports(1)
    command = [_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    address = f"127.0.0.1:{port}"
    return _running(
        command, port, lambda: Server(Folder(client(address), "bucket")), AZURITE_ACCOUNTS=f"{_ACCOUNT}:{_KEY}"
    )


def azure():
    def client(address):
        where = {"blob_storage_authority": address, "dfs_storage_authority": address}
        return pyarrow.fs.AzureFileSystem(
            _ACCOUNT, account_key=_KEY, blob_storage_scheme="http", dfs_storage_scheme="http", **where
        )

    if not hasattr(pyarrow.fs, "AzureFileSystem"):
        raise Absent("this pyarrow has no client for Azure")
    return _azurite(client)


def adlfs():
    """Azure again, through the fsspec client that Ray's guide gives for it."""

    def client(address):
        keys = f"AccountName={_ACCOUNT};AccountKey={_KEY};BlobEndpoint=http://{address}/{_ACCOUNT}"
        azure = module.AzureBlobFileSystem(connection_string=f"DefaultEndpointsProtocol=http;{keys}", anon=False)
        return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(azure))

    module = importlib.import_module(_module("adlfs"))
    return _azurite(client)


@contextlib.contextmanager
def local():
    with tempfile.TemporaryDirectory() as folder:
        yield Server(Folder(pyarrow.fs.LocalFileSystem(), folder), f"{folder}/{{}}")


STORES = {start.__name__: start for start in (local, s3, gcs, azure, adlfs)}

if __name__ == "__main__":
    with STORES[sys.argv[1]]() as started:
        sys.exit(subprocess.call([word.replace("{}", started.uri.format("runs")) for word in sys.argv[2:]]))
