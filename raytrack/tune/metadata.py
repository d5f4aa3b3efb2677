"""Ask a cloud whether it is about to take this machine back. Each function gives the seconds left, or ``None``."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_TIMEOUT_SECONDS = 2.0
_TOKEN_SECONDS = 1.0
_LINK_LOCAL = "http://169.254.169.254"
_GCP_LONGEST_SECONDS = 120.0
_AZURE_FIRST_ANSWER_SECONDS = 130.0  # The first request switches the service on, which takes up to two minutes.
_AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")  # A Freeze only pauses the machine.
_AZURE_HORIZON_SECONDS = 300.0  # Maintenance may be announced days ahead, and the machine is of use until then.
_HOP_LIMIT = (
    "AWS's metadata service wants a token and sends none, as happens in a container when the instance's hop limit is "
    "1. Raise it with: aws ec2 modify-instance-metadata-options --http-put-response-hop-limit 2 --instance-id ID"
)


def aws(endpoint: str | None) -> float | None:
    base = f"{(endpoint or _LINK_LOCAL).rstrip('/')}/latest"
    token_header = _aws_token_header(base)
    try:
        action = _ask(Request(f"{base}/meta-data/spot/instance-action", headers=token_header))
    except HTTPError as error:
        if error.code == 404:
            return None
        if error.code == 401 and not token_header:
            raise OSError(_HOP_LIMIT) from None
        raise
    return datetime.strptime(json.loads(action)["time"], "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time()


def _aws_token_header(base: str) -> dict[str, str]:
    """Ask for a token. Its answer may never reach a container, and many instances also answer without one."""
    request = Request(f"{base}/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}, method="PUT")
    try:
        return {"X-aws-ec2-metadata-token": _ask(request, _TOKEN_SECONDS)}
    except OSError:
        return {}


def gcp(host: str | None) -> float | None:
    """GCP does not say how long is left, so this gives the most that can be."""
    url = f"http://{host or 'metadata.google.internal'}/computeMetadata/v1/instance/preempted"
    answer = _ask(Request(url, headers={"Metadata-Flavor": "Google"}))
    return {"TRUE": _GCP_LONGEST_SECONDS, "FALSE": None}[answer.strip()]


def azure(endpoint: str | None) -> float | None:
    """Read the Scheduled Events. Those of the other machines in a scale set are among them."""
    base = f"{(endpoint or _LINK_LOCAL).rstrip('/')}/metadata"
    headers = {"Metadata": "true"}
    name = _ask(Request(f"{base}/instance/compute/name?api-version=2021-02-01&format=text", headers=headers))
    request = Request(f"{base}/scheduledevents?api-version=2020-07-01", headers=headers)
    seconds_left = []
    for event in json.loads(_ask(request, _AZURE_FIRST_ANSWER_SECONDS))["Events"]:
        machines = [machine.lower() for machine in event["Resources"]]
        if event["EventType"] not in _AZURE_ENDINGS or name.strip().lower() not in machines:
            continue
        if event["NotBefore"]:
            seconds_left.append(parsedate_to_datetime(event["NotBefore"]).timestamp() - time.time())
        elif event["EventType"] in (
            "Preempt",
            "Terminate",
        ):  # It has started. A reboot is still listed once it is over.
            seconds_left.append(0.0)
    return min((seconds for seconds in seconds_left if seconds <= _AZURE_HORIZON_SECONDS), default=None)


def _ask(request: Request, timeout: float = _TIMEOUT_SECONDS) -> str:
    """Send the request, and never through a proxy, which would answer for its own machine."""
    with build_opener(ProxyHandler({})).open(request, timeout=timeout) as response:
        return str(response.read().decode())


@dataclass(frozen=True)
class Cloud:
    ask: Callable[[str | None], float | None]
    address_variable: str  # The one by which the provider's own SDK takes another address.
    notice_seconds: float
    condition: str = ""  # What that much notice depends on. Without it, the machine may go at once.


CLOUDS = {
    "aws": Cloud(aws, "AWS_EC2_METADATA_SERVICE_ENDPOINT", 120.0),
    "gcp": Cloud(
        gcp,
        "GCE_METADATA_HOST",
        _GCP_LONGEST_SECONDS,
        "GCP gives that only to machines made with --preemption-notice-duration=120s, and shuts others down at once",
    ),
    "azure": Cloud(azure, "AZURE_POD_IDENTITY_AUTHORITY_HOST", 30.0),
}
