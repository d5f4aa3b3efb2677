"""Ask a cloud whether it is about to take this machine back. Each function gives the seconds left, or ``None``."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

_TIMEOUT_SECONDS = 2.0


def aws(endpoint: str | None) -> float | None:
    base = f"{(endpoint or 'http://169.254.169.254').rstrip('/')}/latest"
    token = _ask(Request(f"{base}/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}, method="PUT"))
    try:
        action = _ask(Request(f"{base}/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token}))
    except HTTPError as error:
        if error.code == 404:
            return None
        raise
    return datetime.strptime(json.loads(action)["time"], "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time()


def gcp(host: str | None) -> float | None:
    url = f"http://{host or 'metadata.google.internal'}/computeMetadata/v1/instance/preempted"
    return {"TRUE": 30.0, "FALSE": None}[_ask(Request(url, headers={"Metadata-Flavor": "Google"})).strip()]


def _ask(request: Request) -> str:
    """Send the request, and never through a proxy, which would answer for its own machine."""
    with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS) as response:
        return str(response.read().decode())


@dataclass(frozen=True)
class Cloud:
    ask: Callable[[str | None], float | None]
    address_variable: str  # The one by which the provider's own SDK takes another address.
    notice_seconds: float


CLOUDS = {
    "aws": Cloud(aws, "AWS_EC2_METADATA_SERVICE_ENDPOINT", 120.0),
    "gcp": Cloud(gcp, "GCE_METADATA_HOST", 30.0),
}
