"""The changes that a prediction can ask for."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Literal

from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PathLike
from chakra_tools.hardware.cluster import Cluster, cluster_given, in_gb_per_second
from chakra_tools.hardware.gpu import Gpu, gpu_named

_SLOWEST, _FASTEST = 1e-6, 1e12


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """Changes to predict; they combine. A speed of 2 is twice as fast."""

    gpu_speed: float = 1
    host_speed: float = 1
    network_speed: float = 1
    group_speeds: Mapping[str, float] = field(default_factory=dict)  # by a group's name or description
    op_speeds: Mapping[str, float] = field(default_factory=dict)  # by regular expression
    no_host_syncs: str | None = None  # a regular expression; "" removes all
    collectives_on_compute_stream: bool = False
    graph_launch: str | None = None  # such as "forward+backward,optimizer"
    graph_mode: Literal["replay", "lazy"] = "replay"
    ranks: Collection[int] | None = None  # the ranks that change; None for all
    without_profiler: bool = False  # on all ranks, and before every other change
    step_time_us: float | None = None  # of the unprofiled job; it implies `without_profiler`
    gpu: PathLike | None = None  # a name, or a file
    traced_gpu: PathLike | None = None
    gpus_per_node: int | None = None
    intra_node_bandwidth: float | str | None = None  # GB/s for each GPU, or such as "400Gb/s"
    inter_node_bandwidth: float | str | None = None
    inter_node_latency: float | None = None  # microseconds
    cluster: Cluster | PathLike | None = None  # the four above outrank it

    @cached_property
    def target_gpu(self) -> Gpu | None:
        return None if self.gpu is None else gpu_named(self.gpu)

    @cached_property
    def source_gpu(self) -> Gpu | None:
        return None if self.traced_gpu is None else gpu_named(self.traced_gpu)

    @cached_property
    def target_cluster(self) -> Cluster:
        within, between = map(in_gb_per_second, (self.intra_node_bandwidth, self.inter_node_bandwidth))
        return cluster_given(self.cluster, Cluster(self.gpus_per_node, within, between, self.inter_node_latency))

    @property
    def files(self) -> list[PathLike]:
        """What it may read."""
        return [one for one in (self.gpu, self.traced_gpu, self.cluster) if isinstance(one, str | os.PathLike)]

    @property
    def removes_profiler(self) -> bool:
        return self.without_profiler or self.step_time_us is not None

    @property
    def network_speeds(self) -> list[float]:
        return [self.network_speed, *(self.network_speed * speed for speed in self.group_speeds.values())]

    def __post_init__(self) -> None:
        for name in ("gpu_speed", "host_speed", "network_speed"):
            _require_speed(name, getattr(self, name))
        for name in ("group_speeds", "op_speeds"):
            speeds = getattr(self, name)
            fits = isinstance(speeds, Mapping) and all(isinstance(key, str) for key in speeds)
            require(fits, name, speeds, 'a dict from text to speeds, such as {"name": 2}')
            for key, speed in speeds.items():
                _require_speed(f"{name}[{key!r}]", speed)
        syncs, on_stream, plan = self.no_host_syncs, self.collectives_on_compute_stream, self.graph_launch
        require(isinstance(syncs, str | None), "no_host_syncs", syncs, 'a regular expression, or "" for all syncs')
        require(on_stream in (False, True), "collectives_on_compute_stream", on_stream, "True or False")
        require(isinstance(plan, str | None), "graph_launch", plan, 'text such as "forward+backward,optimizer"')
        require(self.graph_mode in ("replay", "lazy"), "graph_mode", self.graph_mode, '"replay" or "lazy"')
        require(self.without_profiler in (False, True), "without_profiler", self.without_profiler, "True or False")
        time = self.step_time_us
        require(
            time is None or (isinstance(time, Real) and 0 < float(time) < 1e15),
            "step_time_us",
            time,
            "a positive number",
        )
        fits = isinstance(self.ranks, Collection) and all(isinstance(rank, Integral) for rank in self.ranks)
        require(fits or self.ranks is None, "ranks", self.ranks, "a list of ranks, or None for all")
        for name, kinds in (("gpu", ()), ("traced_gpu", ()), ("cluster", (Cluster,))):
            value = getattr(self, name)
            require(value is None or isinstance(value, (str, os.PathLike, *kinds)), name, value, "a name or a path")
        _ = self.target_gpu, self.source_gpu, self.target_cluster  # so that a bad one is refused at once


def _require_speed(name: str, speed: object) -> None:
    require(isinstance(speed, Real), name, speed, "a number; 2 is twice as fast")
    if not _SLOWEST <= float(speed) <= _FASTEST:  # type: ignore[arg-type]
        raise ChakraError(f"A speed of {speed} is out of range.", "Give a positive number; 2 is twice as fast.")
