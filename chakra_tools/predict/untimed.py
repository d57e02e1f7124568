"""Time graphs that have only FLOPs and sizes, such as STAGE's, by our models of a GPU and a network.

Their nodes name no stream, so they are issued as ASTRA-sim would: on each rank one computes and one communicates at a
time. The result is a prediction like a dry run's, and takes any further what-if.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.runnable import with_slots
from chakra_tools.et.loading import read_source
from chakra_tools.et.stage import is_from_stage
from chakra_tools.hardware import uncertainty
from chakra_tools.hardware.cluster import Cluster, Machine, cluster_of, network_of
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.hardware.gpu import Gpu, as_device
from chakra_tools.hardware.kernel_time import kernel_time
from chakra_tools.hardware.operator_time import dtype_on
from chakra_tools.job import kinds
from chakra_tools.job.info import Account, Info
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.node import Edge, Graph, Node
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.replay.run import measured_run
from chakra_tools.job.replay.schedule import Schedule
from chakra_tools.job.replay.timing import timing_of
from chakra_tools.job.tables_builder import tables_of
from chakra_tools.notes import Notes
from chakra_tools.predict.modelled_collectives import guessed_bandwidth_text
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.records import Kernel, Profiling

_MATMUL_INTENSITY = 16  # operations for each byte, from which on a node counts as a matmul
_HOST_NODES_STREAM = 0
_COMPUTE_STREAM = 1
_COMM_STREAM = 2  # each peer that a rank receives from has a further one


def timed_graphs(job: Job, gpu: Gpu, asked: Cluster) -> Graphs:
    cluster = asked.over(cluster_of(gpu))
    network = network_of(gpu, cluster)
    dtype = dtype_on(gpu, "bfloat16")
    notes = Notes()
    work = _compute_times(job, gpu, dtype, notes)
    transfer, crosses_nodes = _transfer_times(job, network)
    if not work.any() and not transfer.any():
        raise ChakraError("These graphs have no durations, no FLOPs and no sizes.", "There is nothing to time them by.")
    run = measured_run(job)

    def schedule_of(work: Array, transfer: Array) -> Schedule:
        timing = timing_of(job, rounded_ns(work), rounded_ns(transfer))
        return with_slots(replace(run, timing=timing), False).schedule()

    # Each end of the range has all models err the same way.
    sources = [read_source(source) for source in job.sources]
    kernel_factor = np.where(job.nodes.duration > 0, 1, 1 + uncertainty.KERNEL_ERROR["modelled"])
    comm_factor = 1 + np.where(
        crosses_nodes, uncertainty.COMM_ERROR_BETWEEN_NODES, uncertainty.COMM_ERROR_WITHIN_A_NODE
    )
    quick = work / kernel_factor, transfer / comm_factor
    slow = work * kernel_factor, transfer * comm_factor
    if crosses_nodes.any() and not asked.inter_node_bandwidth:
        notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(network))
        least, most = (
            _transfer_times(job, network._replace(inter=network.inter * factor))[0]
            for factor in uncertainty.GUESSED_BANDWIDTH_FACTORS
        )
        quick = quick[0], most / comm_factor
        slow = slow[0], least * comm_factor
        cluster = replace(cluster, inter_node_bandwidth=None)
    if is_from_stage(sources[0].info):
        text = (
            "STAGE counts multiply-adds and elements, which are taken for FLOPs and bytes; the range allows twice each"
        )
        notes.say("guessed", "stage_units", text)
        slow = 2 * slow[0], 2 * slow[1]
    schedule = schedule_of(work, transfer)
    low, high = (float(schedule_of(*times).end.max() / schedule.end.max()) for times in (quick, slow))

    account = Account(
        notes=list(notes),
        changes=[", ".join([f"untimed graphs on {gpu.label}, in {dtype}", *asked.descriptions()])],
        step_range=(round(min(low, 1), 4), round(max(high, 1), 4)),
    )
    # Graphs that only communicate have no kernels to show that they are on a GPU.
    machine = Machine(gpu=gpu, cluster=cluster, asked=asked, network_gpu=None if work.any() else gpu)
    world = world_size(view_of(job))
    graphs = {}
    for index, (rank, source) in enumerate(zip(job.ranks, sources, strict=True)):
        nodes = _nodes_of_rank(job, index, source, schedule, dtype)
        info = Info(0, nodes[-1].start, rank, world, groups=job.infos[index].groups, steps=(1,), machine=machine)
        info.account = account
        info.devices = [as_device(gpu)]
        info.profiling = Profiling(removed=True)
        graphs[rank] = Graph(info, nodes)
    return tables_of(graphs, job.groups)


def _compute_times(job: Job, gpu: Gpu, dtype: str, notes: Notes) -> Array:
    """Return each node's nanoseconds, which are 0 for one that communicates, or has no duration and no cost."""
    costs = job.costs
    has_cost = ((costs.flops > 0) | (costs.bytes > 0)) & ~job.is_comm[costs.node]
    work = np.zeros(len(job.nodes))
    flops, size = (np.maximum(column[has_cost], 1) for column in (costs.flops, costs.bytes))
    work[costs.node[has_cost]] = 1000 * kernel_time(gpu, dtype, flops, size)
    is_given = job.nodes.duration > 0
    work[is_given] = job.nodes.duration[is_given]
    text = "nodes that keep the duration in their graph, whatever the GPU"
    notes.count("guessed", "durations_kept", text, int(is_given.sum()))
    without_cost = int(np.count_nonzero((work == 0) & ~job.is_comm))
    notes.count("guessed", "nodes_without_cost", "nodes with neither FLOPs nor bytes, which take no time", without_cost)
    return work


def _transfer_times(job: Job, network: Network) -> tuple[Array, Array]:
    """Return each comm op's nanoseconds, and whether it crosses nodes."""
    known: dict[object, tuple[float, bool]] = {}
    found = []
    for comm, rank in zip(job.comm_ops.records, job.ranks_of(job.comm_ops.node), strict=True):
        is_transfer = comm.kind in kinds.TRANSFER_KINDS
        key = comm.kind, comm.bytes, (rank, comm.peer) if is_transfer else comm.group
        if key not in known:
            ranks = (rank, comm.peer) if is_transfer else job.members.get(comm.group, ())
            if not ranks or min(ranks) < 0 or comm.bytes < 0:
                cause = f"A {comm.kind} of rank {rank} has no size, peer or known group, so it cannot be timed."
                raise ChakraError(cause, "Give the groups file with --groups; `chakra check` lists other faults.")
            placement = Placement.of(ranks, network.gpus_per_node)
            time_us = collective_time(network, comm.kind, comm.bytes, placement).total() if len(set(ranks)) > 1 else 0
            known[key] = 1000 * time_us, placement.crosses_nodes
        found.append(known[key])
    times, crosses_nodes = np.array(found, float).reshape(-1, 2).T
    return times, crosses_nodes != 0


def _nodes_of_rank(job: Job, index: int, source: Graph, schedule: Schedule, dtype: str) -> list[Node]:
    """Return a rank's nodes on streams, within one step whose host launches them all and waits for them."""
    rows = np.arange(job.nodes.first[index], job.nodes.first[index + 1])
    starts = schedule.start(rows)
    ends = schedule.end[rows]
    ids = job.nodes.ids[index].tolist()
    originals = {node.id: node for node in source.nodes}
    comm_rows = slice(*job.comm_ops.node.searchsorted([rows[0], rows[-1] + 1]))
    comms = dict(zip(job.comm_ops.node[comm_rows].tolist(), job.comm_ops.records[comm_rows], strict=True))
    first_free = max(ids) + 1
    length = int(ends.max())
    step = Node(first_free, f"{kinds.STEP_PREFIX}1", kinds.ANNOTATION, True, 1, inclusive=length)
    launch = Node(step.id + 1, "[launch]", kinds.LAUNCH_CALL, True, 1, parents=(step.id,), after=(step.id,))
    nodes = [step, launch]
    tails: dict[int, Node] = {}
    for position in np.lexsort((rows, starts, ends)).tolist():
        original = originals[ids[position]]
        comm = comms.get(rows.item(position))
        lane = _COMM_STREAM + (1 + comm.peer if comm.kind == "recv" else 0) if comm else _COMPUTE_STREAM
        if original.on_host and not comm:
            lane = _HOST_NODES_STREAM
        tail = tails.get(lane)
        start = max(starts.item(position), tail.end if tail else 0)
        time = ends.item(position) - start
        node = Node(original.id, original.name, kinds.KERNEL, False, lane, start, time, time, time, (step.id,))
        node.after = (tail.id,) if tail else ()
        waits = dict.fromkeys(other for other in original.sources() if other not in node.after)
        node.edges = (Edge(launch.id, kinds.LAUNCH), *(Edge(other, kinds.STREAM_WAIT) for other in waits))
        node.comm = comm and comm.copy()
        node.type = original.type if comm else kinds.COMPUTE
        if not comm and not original.duration:
            node.num_ops = max(original.num_ops or 0, 1)
            node.tensor_size = max(original.tensor_size or 0, 1)
            node.kernel = Kernel(
                "matmul" if node.num_ops > _MATMUL_INTENSITY * node.tensor_size else "elementwise", dtype
            )
        tails[lane] = node
        nodes.append(node)
    sync = Node(step.id + 2, "cudaDeviceSynchronize", kinds.SYNC_CALL, True, 1, 0, 0, length, length, (step.id,))
    sync.after = (launch.id,)
    sync.edges = tuple(Edge(tail.id, kinds.HOST_WAIT) for tail in tails.values())
    return [*nodes, sync, Node(step.id + 3, "[end]", kinds.END, True, 1, length, after=(sync.id,))]
