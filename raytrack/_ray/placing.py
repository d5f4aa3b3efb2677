"""Keep Tune's trials off some nodes. ``tune/failing.py`` says which.

Tune asks for its placement groups long before it uses them, and gives a group to any trial with equal resources. So
the nodes are left out where the groups are made, and the groups that still wait are made again when the nodes change.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import ray
from ray.air.execution.resources.request import ResourceRequest
from ray.tune import PlacementGroupFactory

Resources = Mapping[str, float]


def is_supported() -> bool:
    """Tell whether this Ray can keep a placement group off a node."""
    return "bundle_label_selector" in inspect.signature(ray.util.placement_group).parameters


class Elsewhere(PlacementGroupFactory):
    """A trial's resources, on other nodes than ``nodes``. It pickles as the stock class, and so is in no snapshot."""

    def __init__(self, stock: PlacementGroupFactory, nodes: Collection[str]) -> None:
        self.__dict__.update(stock.__dict__)
        self.stock = stock
        self.nodes = frozenset(nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elsewhere) and (self.stock, self.nodes) == (other.stock, other.nodes)

    def __hash__(self) -> int:
        return hash((self.stock, self.nodes))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copy.copy, (self.stock,)


class Placing:
    """Wraps the manager that makes Tune's placement groups. Until it is told to ``avoid``, it changes nothing."""

    def __init__(self, tune: Any) -> None:
        self._inner = tune._actor_manager._resource_manager
        tune._actor_manager._resource_manager = self
        self._waiting: Counter[ResourceRequest] = Counter()  # The groups that no trial has taken yet.
        self._left_out: dict[ResourceRequest, frozenset[str]] = {}  # As those were made.
        self._avoided: frozenset[str] = frozenset()
        self._cluster: Mapping[str, Resources] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def avoid(self, nodes: Collection[str], cluster: Mapping[str, Resources]) -> None:
        """Keep new trials off these nodes, as long as the rest of the ``cluster`` could hold them."""
        self._avoided = frozenset(nodes)
        self._cluster = cluster
        for request, count in list(self._waiting.items()):
            if self._to_leave_out(request) == self._left_out[request]:
                continue
            for _ in range(count):
                self.cancel_resource_request(request)
            for _ in range(count):
                self.request_resources(request)

    def request_resources(self, resource_request: ResourceRequest) -> None:
        nodes = self._to_leave_out(resource_request)
        self._waiting[resource_request] += 1
        self._left_out[resource_request] = nodes
        self._inner.request_resources(_without(resource_request, nodes))

    def cancel_resource_request(self, resource_request: ResourceRequest) -> None:
        self._inner.cancel_resource_request(resource_request)
        self._waiting[resource_request] -= 1

    def acquire_resources(self, resource_request: ResourceRequest) -> Any:
        acquired = self._inner.acquire_resources(resource_request)
        if acquired is not None:
            self._waiting[resource_request] -= 1
        return acquired

    def _to_leave_out(self, request: ResourceRequest) -> frozenset[str]:
        choices = [self._avoided]
        if isinstance(request, Elsewhere):
            choices = [self._avoided | request.nodes, request.nodes]
        for nodes in choices:
            others = [resources for node, resources in self._cluster.items() if node not in nodes]
            if nodes and fits(request.bundles, request.strategy, others):
                return nodes
        return frozenset()


def fits(bundles: list[dict[str, float]], strategy: str, nodes: list[Resources]) -> bool:
    """Tell whether these nodes, once idle, would surely hold a placement group."""
    if strategy == "STRICT_PACK":
        total: Counter[str] = Counter()
        for bundle in bundles:
            total.update(bundle)
        bundles = [dict(total)]
    free = [dict(node) for node in nodes]
    for bundle in bundles:
        roomy = [node for node in free if all(node.get(name, 0) >= amount for name, amount in bundle.items())]
        if not roomy:
            return False
        node = roomy[0]
        for name, amount in bundle.items():
            node[name] = node.get(name, 0) - amount
        if strategy == "STRICT_SPREAD":
            node.clear()
    return True


def _without(request: ResourceRequest, nodes: frozenset[str]) -> ResourceRequest:
    """Return a request that equals this one, and whose groups keep off ``nodes``."""
    if not nodes:
        return request
    arguments = dict(request._bound.arguments)
    selectors = arguments.get("bundle_label_selector") or [{} for _ in request.bundles]
    off_them = {"ray.io/node-id": f"!in({','.join(sorted(nodes))})"}
    arguments["bundle_label_selector"] = [off_them | selector for selector in selectors]

    equal = object.__new__(type(request))
    vars(equal).update(vars(request), to_placement_group=lambda: ray.util.placement_group(**arguments))
    return equal
