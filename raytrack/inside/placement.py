"""Where a command's program runs: which node of its trial this is, and where the trial's processes meet."""

import json
import os
import secrets
import socket
from dataclasses import asdict, dataclass, field

_VARIABLE = "RAYTRACK_PLACEMENT"


@dataclass(frozen=True)
class Placement:
    """One node's part in an attempt. The ranks meet at ``port`` on the first of ``addresses``, which is node 0's."""

    port: int
    node: int = 0
    addresses: tuple[str, ...] = ("127.0.0.1",)
    key: str = field(default_factory=secrets.token_hex, repr=False)  # By which the attempt's nodes know each other.

    @property
    def nodes(self) -> int:
        return len(self.addresses)

    @property
    def leader(self) -> str:
        return self.addresses[0]

    @property
    def address(self) -> str:
        return self.addresses[self.node]

    def as_variables(self) -> dict[str, str]:
        """Return the variables that tell this to raytrack's hooks, and to a script that forms its group by itself."""
        variables = {
            _VARIABLE: json.dumps(asdict(self)),
            "MASTER_ADDR": self.leader,
            "MASTER_PORT": str(self.port),
            "PET_MASTER_PORT": str(self.port),  # torchrun reads those that begin so.
        }
        if self.nodes > 1:
            group = {"MASTER_ADDR": self.leader, "NNODES": str(self.nodes), "NODE_RANK": str(self.node)}
            for name, value in group.items():
                variables[name] = value
                variables[f"PET_{name}"] = value
        return variables


def current() -> Placement:
    """Return the placement of this process, which a command's trial has started."""
    fields = json.loads(os.environ[_VARIABLE])
    return Placement(fields["port"], fields["node"], tuple(fields["addresses"]), fields["key"])


def free_port(preferred: int = 0) -> int:
    """Return a port that nothing on this node listens on: ``preferred``, if that is one."""
    try:
        listener = socket.create_server(("", preferred))
    except OSError:
        listener = socket.create_server(("", 0))
    with listener:
        return int(listener.getsockname()[1])
