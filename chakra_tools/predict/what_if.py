"""The changes that a prediction can ask for."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Literal

from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PathLike
from chakra_tools.hardware.cluster import CLUSTER_KEYS, Cluster, cluster_given
from chakra_tools.hardware.gpu import Gpu, gpu_named
from chakra_tools.text import bucket_bytes_in

MEBIBYTE = 1 << 20
_SLOWEST = 1e-6
_FASTEST = 1e12
_MOST_REPEATS = 10_000


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """Changes to predict. They combine, and a speed of 2 is twice as fast.

    Args:
        gpu_speed: The speed of all kernels and copies.
        host_speed: The speed of the host's work.
        network_speed: The speed of all transfers.
        group_speeds: The speed of a process group's transfers, by its name or description.
        op_speeds: The speed of operators and kernels, by a regular expression on their names.
        no_host_syncs: Remove the host's syncs in what matches this regular expression; "" removes all.
        no_host_pauses: Remove the host's one-off pauses, such as garbage collections.
        collectives_on_compute_stream: Run collectives on the compute stream.
        graph_launch: The phases to launch as CUDA graphs, such as "forward+backward,optimizer".
        graph_mode: Whether those graphs are captured once and replayed, or built lazily in each step.
        ranks: The ranks that change; None for all.
        without_profiler: Take the profiler's cost out, on all ranks and before every other change.
        step_time_us: The step time of the unprofiled job. It implies `without_profiler`.
        gpu: Another GPU, by its name or its file.
        traced_gpu: The GPU that was traced, where the trace does not tell.
        gpus_per_node: How many GPUs share a node.
        intra_node_bandwidth: GB/s for each GPU within a node, or text such as "400Gb/s".
        inter_node_bandwidth: The same between nodes.
        inter_node_latency: Microseconds for each hop between nodes.
        gpus_per_leaf, oversubscription, rails, gpus_per_pod, pod_oversubscription, routing, link_speed: The switches,
            as in `Cluster`.
        placement: As in `Cluster`, or else a list with each rank's GPU, or a file with that list.
        cluster: A `Cluster`, or its file. The settings before this argument outrank it.
        layers: The number of layers of the whole model, over all stages.
        batch: The size of one microbatch on one rank, as it was traced and as it is wanted.
        microbatches: The number of microbatches in a step.
        dtype: The type in which the model multiplies.
        bucket_size: The size of DDP's buckets, in bytes or as text such as "100MB".
    """

    gpu_speed: float = 1
    host_speed: float = 1
    network_speed: float = 1
    group_speeds: Mapping[str, float] = field(default_factory=dict)
    op_speeds: Mapping[str, float] = field(default_factory=dict)
    no_host_syncs: str | None = None
    no_host_pauses: bool = False
    collectives_on_compute_stream: bool = False
    graph_launch: str | None = None
    graph_mode: Literal["replay", "lazy"] = "replay"
    ranks: Collection[int] | None = None
    without_profiler: bool = False
    step_time_us: float | None = None
    gpu: PathLike | None = None
    traced_gpu: PathLike | None = None
    gpus_per_node: int | None = None
    intra_node_bandwidth: float | str | None = None
    inter_node_bandwidth: float | str | None = None
    inter_node_latency: float | None = None
    gpus_per_leaf: int | None = None
    oversubscription: float | str | None = None
    rails: bool | None = None
    gpus_per_pod: int | None = None
    pod_oversubscription: float | str | None = None
    routing: Literal["adaptive", "ecmp"] | None = None
    placement: PathLike | Sequence[int] | None = None
    link_speed: Mapping[str, float] | str | None = None
    cluster: Cluster | PathLike | None = None
    layers: int | None = None
    batch: tuple[int, int] | None = None
    microbatches: int | None = None
    dtype: Literal["bfloat16", "float8"] | None = None
    bucket_size: int | str | None = None

    @property
    def edits_model(self) -> bool:
        return any((self.layers, self.batch, self.microbatches, self.dtype, self.bucket_size))

    @property
    def batch_sizes(self) -> tuple[int, int] | None:
        return None if self.batch is None else (int(self.batch[0]), int(self.batch[1]))

    @property
    def bucket_bytes(self) -> int | None:
        if not isinstance(self.bucket_size, str):
            return self.bucket_size
        try:
            return bucket_bytes_in(self.bucket_size)
        except ValueError as error:
            raise ChakraError(f"bucket_size: {error}") from None

    @cached_property
    def target_gpu(self) -> Gpu | None:
        return None if self.gpu is None else gpu_named(self.gpu)

    @cached_property
    def source_gpu(self) -> Gpu | None:
        return None if self.traced_gpu is None else gpu_named(self.traced_gpu)

    @cached_property
    def target_cluster(self) -> Cluster:
        return cluster_given(self.cluster, {key: getattr(self, key) for key in CLUSTER_KEYS})

    @property
    def files(self) -> list[PathLike]:
        """The files that it may read."""
        named = self.gpu, self.traced_gpu, self.cluster, self.placement
        return [value for value in named if isinstance(value, str | os.PathLike)]

    @property
    def removes_profiler(self) -> bool:
        return self.without_profiler or self.step_time_us is not None

    @property
    def network_speeds(self) -> list[float]:
        return [self.network_speed, *(self.network_speed * speed for speed in self.group_speeds.values())]

    def __post_init__(self) -> None:
        self._check_speeds()
        self._check_edits()
        self._check_model()
        is_rank_list = isinstance(self.ranks, Collection) and all(isinstance(rank, Integral) for rank in self.ranks)
        require(is_rank_list or self.ranks is None, "ranks", self.ranks, "a list of ranks, or None for all")

        require(isinstance(self.gpu, str | os.PathLike | None), "gpu", self.gpu, "a name or a path")
        require(
            isinstance(self.traced_gpu, str | os.PathLike | None), "traced_gpu", self.traced_gpu, "a name or a path"
        )
        _ = self.target_gpu, self.source_gpu, self.target_cluster  # so that a bad name or file is refused at once

    def _check_speeds(self) -> None:
        for name in ("gpu_speed", "host_speed", "network_speed"):
            _require_speed(name, getattr(self, name))
        for name in ("group_speeds", "op_speeds"):
            speeds = getattr(self, name)
            is_by_text = isinstance(speeds, Mapping) and all(isinstance(key, str) for key in speeds)
            require(is_by_text, name, speeds, 'a dict from text to speeds, such as {"name": 2}')
            for key, speed in speeds.items():
                _require_speed(f"{name}[{key!r}]", speed)

    def _check_edits(self) -> None:
        for name in ("no_host_pauses", "collectives_on_compute_stream", "without_profiler"):
            require(getattr(self, name) in (False, True), name, getattr(self, name), "True or False")
        syncs = self.no_host_syncs
        require(isinstance(syncs, str | None), "no_host_syncs", syncs, 'a regular expression, or "" for all syncs')
        plan = self.graph_launch
        require(isinstance(plan, str | None), "graph_launch", plan, 'text such as "forward+backward,optimizer"')
        require(self.graph_mode in ("replay", "lazy"), "graph_mode", self.graph_mode, '"replay" or "lazy"')
        time = self.step_time_us
        is_time = time is None or (isinstance(time, Real) and 0 < float(time) < 1e15)
        require(is_time, "step_time_us", time, "a positive number")

    def _check_model(self) -> None:
        wanted = f"a whole number from 1 to {_MOST_REPEATS:,}"
        for name in ("layers", "microbatches"):
            value = getattr(self, name)
            require(value is None or _is_count(value, _MOST_REPEATS), name, value, wanted)
        batch = self.batch
        is_pair = (
            isinstance(batch, tuple | list) and len(batch) == 2 and all(_is_count(size, 1 << 31) for size in batch)
        )
        require(batch is None or is_pair, "batch", batch, "two positive sizes, the traced one first, such as (8, 16)")
        require(self.dtype in (None, "bfloat16", "float8"), "dtype", self.dtype, '"bfloat16" or "float8"')
        size = self.bucket_bytes
        require(size is None or _is_count(size, 1 << 60), "bucket_size", self.bucket_size, 'bytes, or such as "100MB"')


def _is_count(value: object, most: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= most


def _require_speed(name: str, speed: object) -> None:
    require(isinstance(speed, Real), name, speed, "a number; 2 is twice as fast")
    if not _SLOWEST <= float(speed) <= _FASTEST:  # type: ignore[arg-type]
        raise ChakraError(f"A speed of {speed} is out of range.", "Give a positive number; 2 is twice as fast.")


@dataclass(frozen=True)
class ModelEdits:
    """The part of a what-if that changes the model, with its sizes parsed."""

    layers: int | None = None
    batch: tuple[int, int] | None = None
    microbatches: int | None = None
    dtype: str | None = None
    bucket_bytes: int | None = None

    def descriptions(self) -> Iterator[str]:
        if self.layers:
            yield f"{self.layers} layers" if self.layers > 1 else "1 layer"
        if self.batch:
            yield f"a batch of {self.batch[1]} in place of {self.batch[0]}"
        if self.microbatches:
            yield f"{self.microbatches} microbatches" if self.microbatches > 1 else "1 microbatch"
        if self.dtype:
            yield f"in {self.dtype}"
        if self.bucket_bytes:
            yield f"gradient buckets of {self.bucket_bytes / MEBIBYTE:g} MB"
