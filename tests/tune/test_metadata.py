"""The clouds' metadata services, as stand-ins on loopback that are written from the providers' docs."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raytrack.tune import metadata


def event(kind, seconds, machine="trainer_3"):
    """One of Azure's. It has started if ``seconds`` is None."""
    not_before = "" if seconds is None else formatdate(time.time() + seconds, usegmt=True)
    return {"EventType": kind, "Resources": ["another", machine], "NotBefore": not_before}


class Metadata(BaseHTTPRequestHandler):
    def do_PUT(self):
        if self.server.drops_tokens:  # As a hop limit of 1 does for a container.
            self.server.closing.wait()
            return
        asked = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(200 if asked else 400, "secret")

    def do_GET(self):
        doomed = self.server.doomed()
        if self.path == "/computeMetadata/v1/instance/preempted":
            self.answer(200 if self.headers["Metadata-Flavor"] == "Google" else 403, str(doomed).upper())
        elif self.path.startswith("/metadata/"):
            self.answer_as_azure(doomed)
        elif self.server.needs_token and self.headers["X-aws-ec2-metadata-token"] != "secret":
            self.answer(401, "")
        else:
            when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 120))
            found = doomed and self.path == "/latest/meta-data/spot/instance-action"
            self.answer(200 if found else 404, json.dumps({"action": "terminate", "time": when}))

    def answer_as_azure(self, doomed):
        if self.headers["Metadata"] != "true" or "api-version=" not in self.path:
            self.answer(400, "")
        elif self.path.startswith("/metadata/instance/compute/name?") and "format=text" in self.path:
            self.answer(200, "trainer_3")
        elif self.path.startswith("/metadata/scheduledevents?"):
            events = self.server.events + [event("Preempt", 30)] * doomed
            self.answer(200, json.dumps({"DocumentIncarnation": 1, "Events": events}))
        else:
            self.answer(404, "")

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.doomed = (tmp_path / "doomed").exists
        server.needs_token, server.drops_tokens, server.events = True, False, []
        server.closing = threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_each_cloud_gives_the_seconds_left_and_is_not_asked_through_a_proxy(tmp_path, service, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    assert [metadata.aws(f"{service.url}/"), metadata.gcp(service.host), metadata.azure(service.url)] == [None] * 3
    (tmp_path / "doomed").touch()
    assert 100 < metadata.aws(service.url) <= 120 and 10 < metadata.azure(service.url) <= 30
    assert metadata.gcp(service.host) == 120  # So that a grace period of up to that is not cut short.


def test_a_container_that_gets_no_token_from_aws_asks_without_one_or_names_the_hop_limit(
    tmp_path, service, monkeypatch
):
    monkeypatch.setattr(metadata, "_TOKEN_SECONDS", 0.05)
    service.drops_tokens = True
    with pytest.raises(OSError, match="--http-put-response-hop-limit 2"):
        metadata.aws(service.url)
    service.needs_token = False
    assert metadata.aws(service.url) is None
    (tmp_path / "doomed").touch()
    assert 100 < metadata.aws(service.url) <= 120


def test_azure_gives_notice_only_of_what_soon_ends_this_machine(service):
    service.events = [
        event("Preempt", 30, machine="trainer_30"),
        event("Freeze", 30),
        event("Redeploy", 7 * 86400),
        event("Reboot", None),
    ]
    assert metadata.azure(service.url) is None
    service.events += [event("Reboot", 250), event("Terminate", 200)]
    assert 150 < metadata.azure(service.url) <= 200
    service.events.append(event("Preempt", None))
    assert metadata.azure(service.url) == 0
