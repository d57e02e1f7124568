"""How many times as long each kernel takes on another GPU. Its measured time is the anchor."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.arithmetic import Arithmetic, arithmetic_of
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import carried_over, time_at_rate
from chakra_tools.model.info import Kernel
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array, positions_in

BY_FLOPS, BY_BYTES, BY_FLOOR, BY_LINK, BY_NAME, UNCHANGED = range(6)
WAYS = "flops", "bytes", "floor", "link", "name", "unchanged"
_ERRORS = np.array([0.12, 0.15, 0.2, 0.25, 0.3, 0.5])  # for each way: how far off all of its kernels may be together
_ODD_ERROR = 0.3  # attention and convolutions depend more on their libraries than matmuls do
_TINY_US = 5
_HOST_COPY, _PEER_COPY = re.compile(r"HtoD|DtoH|HostToDevice|DeviceToHost"), re.compile(r"PtoP|Peer")
_COPY_EFFICIENCY = 0.8


class KernelRatios(NamedTuple):
    """For each of `job.computing`."""

    ratio: Array
    way: Array
    error: Array


class _Alike(NamedTuple):
    """Kernels of one name and description."""

    name: str
    kernel: Kernel
    us: Array
    flops: Array  # 1 or less where unknown
    bytes: Array


def kernel_ratios(job: Job, old: list[Gpu | None], new: Gpu) -> KernelRatios:
    """`old` has each rank's GPU, or None for a rank that stays as it is."""
    nodes, costs, rows = job.nodes, job.costs, job.computing
    found = KernelRatios(np.ones(len(rows)), np.full(len(rows), NO_ROW), np.zeros(len(rows)))
    places, kernels = positions_in(costs.node, rows), (*costs.kernels, Kernel())
    kernel, flops, size = (np.append(column, -1)[places] for column in (costs.kernel, costs.flops, costs.bytes))
    kernel, us = kernel % len(kernels), np.maximum(nodes.length[rows], 1) / 1000
    gpus = list({id(gpu): gpu for gpu in old}.values())
    gpu_place = np.array([gpus.index(gpu) for gpu in old])[nodes.rank_index(rows)]
    likeness = (nodes.name[rows].astype(np.int64) * len(kernels) + kernel) * len(gpus) + gpu_place
    order = np.argsort(likeness, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(likeness[order])) + 1) if len(rows) else ():
        traced = gpus[gpu_place[own[0]]]
        if traced is not None and traced != new:
            alike = _Alike(nodes.name_of(rows[own[0]]), kernels[kernel[own[0]]], us[own], flops[own], size[own])
            found.ratio[own], found.way[own] = _moved(alike, traced, new)
            is_odd = alike.kernel.family in ("attention", "convolution")
            error = np.maximum(_ERRORS[found.way[own]], _ODD_ERROR * is_odd)
            found.error[own] = error * _strangeness(traced, new)
    return found


def _strangeness(old: Gpu, new: Gpu) -> float:
    """Another maker's libraries, and a chip that nobody measured, are further from what the model knows."""
    makers = {any("AMD" in name for name in gpu.kineto_names) for gpu in (old, new)}
    return len(makers) * (1 if old.curves and new.curves else 1.5)


def _moved(alike: _Alike, old: Gpu, new: Gpu) -> tuple[Array, Array]:
    """The ratios, and the ways."""
    if _HOST_COPY.search(alike.name):
        return _over_a_link(alike, old.host_link, new.host_link)
    if _PEER_COPY.search(alike.name):
        return _over_a_link(alike, old.link, new.link)
    if arithmetic := arithmetic_of(alike.name, alike.kernel.family, alike.kernel.dtype):
        ratio, way = _computing(alike, arithmetic, old, new)
    elif alike.kernel.grid and math.prod(alike.kernel.grid) < min(old.sms, new.sms):
        return np.ones(len(alike.us)), np.where(alike.us < _TINY_US, BY_FLOOR, UNCHANGED)  # it fills neither GPU
    else:
        ratio, way = carried_over(old, new, alike.us, None) / alike.us, np.where(alike.flops > 1, BY_BYTES, BY_NAME)
    return ratio, np.where(alike.us < _TINY_US, BY_FLOOR, way)


def _over_a_link(alike: _Alike, old: float, new: float) -> tuple[Array, Array]:
    """Only the time on the wire changes: a pageable copy also passes through the host's memory."""
    on_wire = np.where(alike.bytes > 1, alike.bytes / (old * 1e3 * _COPY_EFFICIENCY), alike.us - _TINY_US)
    return 1 + np.clip(on_wire / alike.us, 0, 1) * (old / new - 1), np.full(len(alike.us), BY_LINK)


def _computing(alike: _Alike, arithmetic: Arithmetic, old: Gpu, new: Gpu) -> tuple[Array, Array]:
    sides = (old, arithmetic), (new, arithmetic.moved(old, new))
    rates = arithmetic.rate(old), arithmetic.moved(old, new).rate(new)
    flops, size, is_costed = np.maximum(alike.flops, 1), np.maximum(alike.bytes, 1), alike.flops > 1
    before, after = (time_at_rate(gpu, own.rate(gpu), flops, size, own.on(gpu) == "float32") for gpu, own in sides)
    ratio = np.where(is_costed, after / before, carried_over(old, new, alike.us, rates) / alike.us)
    bound = np.where(flops / rates[0] > size / (old.memory_bandwidth * 1e3), BY_FLOPS, BY_BYTES)
    return ratio, np.where(is_costed & (not arithmetic.is_guess), bound, BY_NAME)
