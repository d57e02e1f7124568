"""A step's work by family and by shape, and the rates that it attains against the GPU's limits."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.typical_step import NodeRef, TypicalStep
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.kernels.catalogue import UNKNOWN_COST, arithmetic_of, flops_from_shapes
from chakra_tools.kernels.families import ARITHMETIC_FAMILIES, dtype_of_tensors, family_named
from chakra_tools.model.info import Kernel, OperatorCall
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.python_lists import python_literal_list
from chakra_tools.model.tables import positions_in

_ENOUGH = 0.5  # of their time must have known FLOPs, for a utilisation to mean much
_NO_OPERATOR = OperatorCall("", "", "")


@dataclass
class RooflineRow:
    """Of one rank's step, on average. Rates are of the part whose cost is known; None where none is."""

    family: str
    operator: str  # this and the next two are empty in a family's row
    shapes: str
    dtype: str
    calls: float  # of kernels; in a CPU job, of operators
    time_us: float
    costed_share: float
    tflops: float | None
    tb_per_s: float | None
    share_of_peak_flops: float | None
    share_of_peak_bandwidth: float | None
    place: NodeRef | None


@dataclass
class Limits:
    gpu: str
    tflops: dict[str, float]  # of the types that the job multiplies in
    tb_per_s: float
    link_gbs: float  # to the other GPUs of its node
    network_gbs: float | None  # to other nodes; only a prediction knows it
    flop_utilisation: float | None  # the time that the step's matmuls, convolutions and attention need at the peak
    flops_known_share: float | None  # of their time; below 1, the utilisation is at least that


class _Sum(NamedTuple):
    call: OperatorCall
    family: str
    dtype: str  # that it computes in
    calls: float
    ns: float
    costed_ns: float
    flops: float
    bytes: float
    place: NodeRef | None


def _kernel_sums(step: TypicalStep) -> Iterator[_Sum]:
    job, nodes, costs, rows = step.job, step.job.nodes, step.job.costs, step.within(step.job.computing)
    kernels, operators, places = (
        (*costs.kernels, Kernel()),
        (*job.operators, _NO_OPERATOR),
        positions_in(costs.node, rows),
    )
    kernel, flops, size = (np.append(column, -1)[places] for column in (costs.kernel, costs.flops, costs.bytes))
    operator = np.where(nodes.parent[rows] == NO_ROW, NO_ROW, nodes.operator[nodes.parent[rows]])
    likeness = ((operator.astype(np.int64) + 1) * len(kernels) + kernel % len(kernels)) * len(nodes.names) + nodes.name[
        rows
    ]
    _, firsts, keys = np.unique(likeness, return_index=True, return_inverse=True)
    length, weight = nodes.length[rows], step.weights(rows) / len(job.ranks)
    costed = (flops > UNKNOWN_COST) | ((size > UNKNOWN_COST) & (nodes.role[rows] == Role.GPU_MEMCPY))
    columns = 1, length, length * costed, flops * (flops > UNKNOWN_COST), size * costed
    sums, examples = (
        [np.bincount(keys, weight * column).tolist() for column in columns],
        step.examples(rows, keys, length),
    )
    for key, first in enumerate(firsts.tolist()):
        family, dtype = kernels[kernel[first]][:2]
        arithmetic = arithmetic_of(nodes.name_of(rows[first]), family, dtype)
        dtype = arithmetic.dtype if arithmetic and not arithmetic.is_guess else dtype
        calls, ns, costed_ns, own_flops, own_bytes = (column[key] for column in sums)
        yield _Sum(operators[operator[first]], family, dtype, calls, ns, costed_ns, own_flops, own_bytes, examples[key])


def _host_sums(step: TypicalStep) -> Iterator[_Sum]:
    """Each operator's own time. One that has FLOPs keeps its children's."""
    job, nodes = step.job, step.job.nodes
    rows = step.within(np.flatnonzero(nodes.operator != NO_ROW))
    rows = rows[nodes.names_where(lambda name: name.startswith("aten::"))[nodes.name[rows]]]
    inner = rows[nodes.parent[rows] != NO_ROW]
    own = np.maximum(0, nodes.length[rows] - np.bincount(nodes.parent[inner], nodes.length[inner], len(nodes))[rows])
    keys, weight = nodes.operator[rows], step.weights(rows) / len(job.ranks)
    counts, owns, wholes = (np.bincount(keys, weight * column).tolist() for column in (1, own, nodes.length[rows]))
    for key, place in step.examples(rows, keys, own).items():
        call = job.operators[key]
        flops, dtype = flops_from_shapes(call) or 0, dtype_of_tensors(tuple(map(str, python_literal_list(call.types))))
        costed = wholes[key] * bool(flops)
        yield _Sum(call, family_named(call.name), dtype, counts[key], owns[key], costed, flops * counts[key], 0, place)


def _at_peak(sums: list[_Sum], gpu: Gpu | None) -> float | None:
    """Nanoseconds."""
    known = [one for one in sums if one.flops and one.family in ARITHMETIC_FAMILIES and gpu and one.dtype in gpu.tflops]
    return sum(one.flops / gpu.tflops[one.dtype] / 1000 for one in known) if known and gpu else None


def _work(label: tuple[str, str, str], sums: list[_Sum], gpu: Gpu | None) -> RooflineRow:
    calls, ns, costed, flops, size = (sum(column) for column in zip(*(one[3:8] for one in sums), strict=True))
    longest, at_peak = max(sums, key=lambda one: one.ns), _at_peak(sums, gpu)
    return RooflineRow(
        *label,
        dtype=longest.dtype if label[1] else "",
        calls=calls,
        time_us=ns / 1000,
        costed_share=min(1.0, costed / ns) if ns else 0.0,
        tflops=flops / costed / 1000 if flops and costed else None,
        tb_per_s=size / costed / 1000 if size and costed else None,
        share_of_peak_flops=at_peak / costed if at_peak and costed else None,
        share_of_peak_bandwidth=size / costed / gpu.memory_bandwidth if gpu and size and costed else None,
        place=longest.place,
    )


def work_of(step: TypicalStep, gpu: Gpu | None) -> tuple[list[RooflineRow], list[RooflineRow], Limits | None]:
    """By family, by shape, and the GPU's limits."""
    sums = list(_kernel_sums(step) if len(step.job.computing) else _host_sums(step))
    families, shapes = defaultdict(list), defaultdict(list)
    for one in sums:
        families[one.family or "other", "", ""].append(one)
        if re.search(r"\d", one.call.shapes):
            shapes[one.family or "other", one.call.name, one.call.shapes].append(one)
    by_family, by_shape = (
        sorted((_work(label, own, gpu) for label, own in rows.items()), key=lambda work: -work.time_us)
        for rows in (families, shapes)
    )
    if gpu is None:
        return by_family, by_shape, None
    multiplying = [one for one in sums if one.family in ARITHMETIC_FAMILIES]
    at_peak, time = _at_peak(sums, gpu), sum(one.ns for one in multiplying)
    known = sum(one.costed_ns for one in multiplying) / time if time else None
    cluster = step.job.infos[0].machine.cluster
    limits = Limits(
        gpu=gpu.name,
        tflops={dtype: rate for dtype, rate in gpu.tflops.items() if any(one.dtype == dtype for one in multiplying)},
        tb_per_s=gpu.memory_bandwidth / 1000,
        link_gbs=cluster.intra_node_bandwidth or gpu.link,
        network_gbs=cluster.inter_node_bandwidth,
        flop_utilisation=at_peak / max(1, step.periods.of_job) if at_peak and (known or 0) > _ENOUGH else None,
        flops_known_share=known,
    )
    return by_family, by_shape, limits
