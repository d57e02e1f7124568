"""The machines that a job runs on, and what a graph records of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, get_type_hints

import msgspec

from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PathLike
from chakra_tools.hardware.collective_time import USUAL_LATENCY, Network
from chakra_tools.hardware.gpu import Gpu, gpu_of, read_data
from chakra_tools.hardware.topology import (
    PLACEMENTS,
    ROUTINGS,
    USUAL_GPUS_PER_LEAF,
    Topology,
    link_speeds_in,
    names_a_file,
    placement_in,
    read_placement,
    switches_of,
)
from chakra_tools.notes import Notes
from chakra_tools.records import MAX_WORLD, DeviceProperties
from chakra_tools.text import bandwidth_in, microseconds_in, ratio_in, short

_LARGEST = 1e9
_MOST_GPUS_PER_LEAF = 1 << 12
_RATIOS = 0.25, 1e4
_WORDS = {
    "gpus_per_node": "{} GPUs a node",
    "intra_node_bandwidth": "{:g} GB/s within a node",
    "inter_node_bandwidth": "{:g} GB/s between nodes",
    "inter_node_latency": "{:g} us a hop between nodes",
    "gpus_per_leaf": "{} GPUs a leaf",
    "oversubscription": "leaves oversubscribed {:g}:1",
    "rails": "rails",
    "gpus_per_pod": "{} GPUs a pod",
    "pod_oversubscription": "pods oversubscribed {:g}:1",
    "routing": "{} routing",
    "placement": "placement {}",
    "link_speed": "link speeds {}",
}
_UNITS: dict[str, Callable[[str], float]] = {
    "intra_node_bandwidth": bandwidth_in,
    "inter_node_bandwidth": bandwidth_in,
    "inter_node_latency": partial(microseconds_in, usual_unit="us"),
    "oversubscription": ratio_in,
    "pod_oversubscription": ratio_in,
}
TOPOLOGY_KEYS = Topology._fields[1:]


@dataclass(frozen=True)
class Cluster:
    """The nodes and links that a job runs on. None leaves a value to the GPU's file, or as it was traced.

    With none of the last eight settings, one switch joins all nodes at full speed.

    Args:
        gpus_per_node: How many GPUs share a node.
        intra_node_bandwidth: GB/s for each GPU within a node.
        inter_node_bandwidth: GB/s for each GPU between nodes.
        inter_node_latency: Microseconds for each hop between nodes.
        gpus_per_leaf: How many GPUs' network cards a leaf switch holds.
        oversubscription: A leaf's bandwidth to its cards, over that to the spines.
        rails: Whether each leaf holds the same GPU of several nodes.
        gpus_per_pod: How many GPUs share their spines. Core switches join the pods.
        pod_oversubscription: A spine's bandwidth to its leaves, over that to the cores.
        routing: "adaptive", where a flow spreads over all paths, or "ecmp", where it is hashed onto one.
        placement: "ordered", "scattered", "scattered-nodes", or each rank's GPU in text such as "0-7,32-39".
        link_speed: The speeds of slow or failed links, such as {"card5": 0.5, "leaf1-spine0": 0}.
    """

    gpus_per_node: int | None = None
    intra_node_bandwidth: float | None = None
    inter_node_bandwidth: float | None = None
    inter_node_latency: float | None = None
    gpus_per_leaf: int | None = None
    oversubscription: float | None = None
    rails: bool | None = None
    gpus_per_pod: int | None = None
    pod_oversubscription: float | None = None
    routing: str | None = None
    placement: str | None = None
    link_speed: Mapping[str, float] | str | None = None

    def __post_init__(self) -> None:
        limits = {"gpus_per_node": MAX_WORLD, "gpus_per_leaf": _MOST_GPUS_PER_LEAF, "gpus_per_pod": MAX_WORLD}
        for name, most in limits.items():
            count = getattr(self, name)
            is_count = count is None or (isinstance(count, Integral) and 0 < int(count) <= most)
            require(is_count, name, count, f"a positive whole number, up to {most:,}")
        least_values = {"intra_node_bandwidth": 1e-6, "inter_node_bandwidth": 1e-6, "inter_node_latency": 0}
        for name, least in least_values.items():
            value = getattr(self, name)
            is_in_range = value is None or (isinstance(value, Real) and least <= float(value) < _LARGEST)
            require(is_in_range, name, value, "a positive number")
        for name in ("oversubscription", "pod_oversubscription"):
            value = getattr(self, name)
            is_ratio = value is None or (isinstance(value, Real) and _RATIOS[0] <= float(value) <= _RATIOS[1])
            require(is_ratio, name, value, f"a ratio from {_RATIOS[0]} to {_RATIOS[1]:,g}, such as 4 for 4:1")
        require(isinstance(self.rails, bool | None), "rails", self.rails, "True or False")
        require(self.routing in (None, *ROUTINGS), "routing", self.routing, " or ".join(ROUTINGS))
        if self.placement is not None:
            is_known = isinstance(self.placement, str) and not names_a_file(self.placement)
            require(is_known, "placement", self.placement, f"{', '.join(PLACEMENTS)}, or GPUs such as 0-7,32-39")
            object.__setattr__(self, "placement", placement_in(self.placement))
        if self.link_speed is not None:  # as text, a cluster can be hashed and shown
            object.__setattr__(self, "link_speed", link_speeds_in(self.link_speed))

    def over(self, other: Cluster) -> Cluster:
        """Return this cluster, with what it leaves open taken from the other."""
        return replace(other, **self.given())

    def given(self) -> dict[str, Any]:
        return {key: value for key in CLUSTER_KEYS if (value := getattr(self, key)) is not None}

    def switches_only(self) -> Cluster:
        """Return the settings that go beyond the nodes and their two bandwidths."""
        return replace(UNSPECIFIED, **{key: getattr(self, key) for key in TOPOLOGY_KEYS})

    def without_switches(self) -> Cluster:
        return replace(self, **dict.fromkeys(TOPOLOGY_KEYS))

    def descriptions(self) -> list[str]:
        return [described_setting(key, value) for key, value in self.given().items()]


def described_setting(key: str, value: object) -> str:
    if key in ("rails", "link_speed") and not value:
        return "no rails" if key == "rails" else "no slow links"
    return short(_WORDS[key].format(value), 100)


CLUSTER_KEYS = tuple(field.name for field in fields(Cluster))
UNSPECIFIED = Cluster()
_USUAL = Cluster(gpus_per_node=8, intra_node_bandwidth=300.0, inter_node_bandwidth=50.0)


def cluster_of(gpu: Gpu | None) -> Cluster:
    return _USUAL if gpu is None else Cluster(gpu.gpus_per_node, gpu.link).over(_USUAL)


def network_of(gpu: Gpu | None, cluster: Cluster) -> Network:
    """Return the cluster's network. What it leaves open comes from the GPU's file, or else is a usual value."""
    values = cluster.over(cluster_of(gpu)).given()
    gpus_per_node = int(values["gpus_per_node"])
    return Network(
        fabric=gpu.fabric if gpu else "a100",
        gpus_per_node=gpus_per_node,
        intra=values["intra_node_bandwidth"],
        inter=values["inter_node_bandwidth"],
        latency=float(values.get("inter_node_latency", USUAL_LATENCY)),
        per_peer=gpu.link_per_peer / gpu.link if gpu and gpu.link_per_peer else None,
        topology=_topology_of(cluster, gpus_per_node),
    )


def _topology_of(cluster: Cluster, gpus_per_node: int) -> Topology | None:
    """Return None if the ranks lie in order on one switch, with all links at full speed."""
    if cluster.pod_oversubscription and not cluster.gpus_per_pod:
        raise ChakraError("--pod-oversubscription is given, but the cluster has no pods.", "Add --gpus-per-pod N.")
    topology = Topology(gpus_per_node, **cluster.switches_only().given())
    if _lacks_leaf_size(cluster):
        topology = topology._replace(gpus_per_leaf=USUAL_GPUS_PER_LEAF)
    return None if topology == Topology(gpus_per_node) else topology


def _lacks_leaf_size(cluster: Cluster) -> bool:
    has_leaves = cluster.oversubscription or cluster.rails or cluster.gpus_per_pod or cluster.routing == "ecmp"
    return bool(has_leaves) and not cluster.gpus_per_leaf


def note_switches(cluster: Cluster, network: Network, ranks: int, notes: Notes) -> None:
    """Say what was guessed of the switches, and which of their settings a job of this size cannot feel."""
    if network.topology is None:
        return
    if _lacks_leaf_size(cluster):
        notes.say("guessed", "gpus_per_leaf", f"{USUAL_GPUS_PER_LEAF} GPUs a leaf; give yours with --gpus-per-leaf")
    switches = switches_of(network.topology, ranks)
    if network.topology.gpus_per_leaf and not switches.spines:
        notes.say("warning", "no_effect", "all ranks lie below one leaf, so no traffic reaches the spines")
    elif network.topology.gpus_per_pod and not switches.cores:
        notes.say("warning", "no_effect", "all ranks lie in one pod, so no traffic reaches the cores")


def require_switch_settings(function: str, keywords: Iterable[str]) -> None:
    """Refuse the further keywords of a public function, as Python would, unless they describe switches."""
    for keyword in set(keywords).difference(TOPOLOGY_KEYS):
        raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")


def cluster_given(file: Cluster | PathLike | None, settings: Mapping[str, Any]) -> Cluster:
    """Return the cluster that the user described. Settings take precedence over the file.

    A setting may be text with a unit, and a placement may be a file or a list.
    """
    require(isinstance(file, str | os.PathLike | Cluster | None), "cluster", file, "a name or a path")
    values = dict.fromkeys(CLUSTER_KEYS) | dict(settings)
    try:
        _understand_settings(values)
    except ValueError as error:
        raise ChakraError(str(error)) from error
    flags = Cluster(**values)
    return flags if file is None else flags.over(file if isinstance(file, Cluster) else read_cluster(file))


def _understand_settings(settings: dict[str, Any], folder: str = "") -> None:
    for key, parse in _UNITS.items():
        if isinstance(settings.get(key), str):
            settings[key] = parse(settings[key])
    placement: Any = settings.get("placement")
    if names_a_file(placement):
        settings["placement"] = read_placement(os.path.join(folder, placement))
    elif isinstance(placement, Iterable) and not isinstance(placement, str):
        settings["placement"] = placement_in(",".join(map(str, placement)))


_ClusterFile = msgspec.defstruct(
    "_ClusterFile", [(key, kind, None) for key, kind in get_type_hints(Cluster).items()], forbid_unknown_fields=True
)


def read_cluster(path: PathLike) -> Cluster:
    """Read a cluster file. The path of a placement counts from its folder."""
    described = read_data(path, _ClusterFile, "cluster", partial(_understand_settings, folder=os.path.dirname(path)))
    try:
        return Cluster(**msgspec.structs.asdict(described))
    except ChakraError as error:
        raise ChakraError(f"In {path}: {error.cause}", error.advice) from error


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    gpu: Gpu | None = None  # these two are what a prediction's times hold for
    cluster: Cluster = UNSPECIFIED
    planned: Cluster = UNSPECIFIED  # what `convert` was told to simulate, which need not be where the job ran
    # The rest lets a further prediction come out as if all changes had been asked for at once.
    traced_gpu: Gpu | None = None  # that the rank's kernels were moved from
    network_gpu: Gpu | None = None  # whose links the job kept, when only some ranks were moved
    asked: Cluster = UNSPECIFIED  # the part of `cluster` that the user gave, which another GPU does not replace
    link_speed: Annotated[float, msgspec.Meta(gt=0)] = 1.0  # how many times as fast all transfers were made

    @property
    def switches_to_simulate(self) -> Cluster:
        """`planned` if it has switches, and no prediction was made yet. Such a cluster is a target, not a hint."""
        has_switches = self.planned.switches_only() != UNSPECIFIED
        return self.planned if has_switches and self.cluster == UNSPECIFIED else UNSPECIFIED

    @property
    def hinted(self) -> Cluster:
        """What `convert` was told that may describe where the job ran."""
        return self.planned if self.planned.switches_only() == UNSPECIFIED else UNSPECIFIED

    def but(self, **changes: object) -> Machine:
        return msgspec.structs.replace(self, **changes)


def gpu_in(machine: Machine, devices: list[DeviceProperties], device_id: int = -1) -> tuple[Gpu | None, bool]:
    """Return a rank's GPU, and whether that is a guess."""
    if machine.gpu or not devices:
        return machine.gpu, False
    return gpu_of(device_in(devices, device_id))


def device_in(devices: list[DeviceProperties], device_id: int) -> DeviceProperties:
    """Return the device of that id, or else the first."""
    with_id = [device for device in devices if device.get("id") == device_id]
    return (with_id or devices or [{}])[0]
