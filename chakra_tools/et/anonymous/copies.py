"""Copy a graph field by field. What is not named here is left out, so a field that is added later stays private."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.structs import replace

from chakra_tools.et.anonymous.names import COMM_KINDS, Names, public_description, public_kernel, public_type
from chakra_tools.et.anonymous.smaller import COMPACTED, MERGED
from chakra_tools.et.astra.lowering import STAND_INS
from chakra_tools.et.schema import message
from chakra_tools.et.stage import STAGE_SCHEMA, is_from_stage
from chakra_tools.hardware.cluster import Machine
from chakra_tools.hardware.gpu import Gpu, gpu_of, known_gpus
from chakra_tools.job import info as info_module
from chakra_tools.job.comm import CommOp, SimulatedComm
from chakra_tools.job.info import Account, Info
from chakra_tools.job.job import SIGNS_OF_A_GPU
from chakra_tools.job.kinds import NO_RUNTIME_CALLS, ONLY_A_CAPTURE, EdgeKind, Role
from chakra_tools.job.node import Edge, Graph, Node, Stored
from chakra_tools.job.ranks.view import CLOCKS_IGNORED
from chakra_tools.notes import Note
from chakra_tools.python_lists import python_literal_list
from chakra_tools.records import (
    MEMORY_PARTS,
    NO_OPERATOR,
    DeviceProperties,
    Group,
    Memory,
    Operator,
    Profiling,
    Signature,
)

_ROLES = {role.name.lower() for role in Role}
_EDGE_KINDS = {kind.name.lower() for kind in EdgeKind}
_DEVICE_NUMBERS = "id", "numSms", "totalGlobalMem", "computeMajor", "computeMinor"
_COMM_NUMBERS = (
    *("bytes", "sequence", "peer", "local_peer", "channel", "in_splits", "out_splits"),
    *("batch", "issued_by", "awaited_by", "anchor", "speedup", "is_inferred"),
)
_CHANGE_KINDS = {value for name, value in vars(info_module).items() if name.isupper() and isinstance(value, str)}
_NOTES_THAT_HOLD = {
    CLOCKS_IGNORED: "the ranks were taken for one run whatever their clocks say",
    COMPACTED: MERGED,
    ONLY_A_CAPTURE: "this is the capture of a CUDA graph, in which no kernel runs",
    NO_RUNTIME_CALLS: "no runtime call was traced, so the host's part is unknown",
    **dict.fromkeys(SIGNS_OF_A_GPU, "the trace lacks some or all of the GPU's work"),
}
_DTYPES = "float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4", "int8"


class Copier:
    def __init__(self, names: Names, with_shapes: bool, epoch: int) -> None:
        """`epoch` is the time that becomes 0, since the date of a run can be looked up."""
        self.names = names
        self._with_shapes = with_shapes
        self._epoch = epoch
        self._payloads: dict[tuple[str, ...], Operator] = {}

    def graph(self, graph: Graph) -> Graph:
        first = graph.time_zero()  # another tool's nodes have their times since the epoch
        return Graph(self._info(graph.info), [self._node(node, first) for node in graph.nodes])

    def _node(self, node: Node, time_zero: int) -> Node:
        return Node(
            id=node.id,
            name=self.names.of_node(node),
            role=node.role if node.role in _ROLES else "",
            on_host=node.on_host,
            lane=node.lane,
            start=node.start - time_zero,
            duration=node.duration,
            inclusive=node.inclusive,
            exclusive=node.exclusive,
            parents=node.parents,
            after=node.after,
            edges=tuple(
                Edge(edge.source, edge.kind if edge.kind in _EDGE_KINDS else "unknown", edge.inferred)
                for edge in node.edges
            ),
            payload=self._shapes(node.payload) if self._with_shapes and isinstance(node.payload, Stored) else None,
            type=node.type,
            device=node.device,
            comm=node.comm and self._comm(node.comm),
            num_ops=node.num_ops,
            tensor_size=node.tensor_size,
            kernel=node.kernel and public_kernel(node.kernel, self._with_shapes),
        )

    def _shapes(self, stored: Stored) -> Operator | None:
        """Return the shapes and types of a node's tensors, without their values and without scalars' values."""
        sides = [message("IOInfo").FromString(side) for side in (stored.inputs, stored.outputs)]
        key = tuple(text for side in sides for text in (side.shapes, side.types))
        if any(key) and key not in self._payloads:
            shapes = [msgspec.json.encode(_numbers(python_literal_list(text))) for text in key[::2]]
            types = [msgspec.json.encode(list(map(public_type, python_literal_list(text)))) for text in key[1::2]]
            signature = Signature("", 0, 0, 0, shapes[0], types[0], shapes[1], types[1])
            self._payloads[key] = replace(NO_OPERATOR, signature=signature)
        return self._payloads.get(key)

    def _comm(self, comm: CommOp) -> CommOp:
        told = comm.simulated
        simulated = SimulatedComm(
            type=told.type,
            comm_type=told.comm_type,
            comm_size=told.comm_size,
            pg_name=told.pg_name and self.names.of_group(told.pg_name),
            comm_src=told.comm_src,
            comm_dst=told.comm_dst,
            comm_tag=told.comm_tag,
            involved_dim=told.involved_dim,
            stand_in=told.stand_in if told.stand_in in STAND_INS else "",
        )
        return CommOp(
            kind=comm.kind if comm.kind in ("", *COMM_KINDS) else "custom",
            group=self._group_name(comm.group),
            simulated=simulated,
            **{key: getattr(comm, key) for key in _COMM_NUMBERS},
        )

    def _group_name(self, name: str) -> str:
        """A leading @ says that the name means nothing to other ranks."""
        return self.names.numbered("@group {}", name) if name.startswith("@") else self.names.of_group(name)

    def _info(self, info: Info) -> Info:
        if info.origin is None:
            return Info(other_attrs=[STAGE_SCHEMA] if is_from_stage(info) else [])
        profiling = info.profiling
        collections = tuple((max(0, start - self._epoch), length) for start, length in profiling.collections)
        return Info(
            origin=info.origin - self._epoch,
            profiled=info.profiled,
            rank=info.rank,
            world_size=info.world_size,
            host_name=info.host_name and self.names.numbered("host {}", info.host_name),
            groups=[
                Group(self._group_name(of.name), of.size, of.ranks, public_description(of.description), of.position)
                for of in info.groups
            ],
            account=self._account(info.account),
            devices=list(map(_device, info.devices)),
            steps=info.steps,
            profiling=Profiling(profiling.unprofiled_step, profiling.frames, profiling.removed, collections),
            machine=self._machine(info.machine),
            memory=info.memory and _memory(info.memory),
        )

    def _account(self, account: Account) -> Account:
        text = "these graphs are anonymized, so their names and their notes are gone"
        notes = [Note("replaced", text, key="anonymized")]
        keys = {note.key for note in account.notes}
        notes += [Note("warning", text, key=key) for key, text in _NOTES_THAT_HOLD.items() if key in keys]
        cost = account.profiler_cost
        merged = account.merged
        return Account(
            operators=account.operators,
            device_events=account.device_events,
            costed_share=account.costed_share,
            notes=notes,
            changes=[self.names.numbered("change {}", change) for change in account.changes],
            step_range=account.step_range,
            folded=account.folded,
            typical_step=account.typical_step,
            typical_steps=account.typical_steps,
            step_spread=account.step_spread,
            change_kinds=tuple(kind for kind in account.change_kinds if kind in _CHANGE_KINDS),
            profiler_cost=cost if cost and not any(pattern for pattern, _ in cost.host_speeds) else None,
            usual_lags=account.usual_lags,
            starts_idle=account.starts_idle,
            waits_for_step_before=account.waits_for_step_before,
            merged=merged and msgspec.structs.replace(merged, name=self.names.numbered("job {}", merged.name)),
        )

    def _machine(self, machine: Machine) -> Machine:
        gpus = {key: self._gpu(getattr(machine, key)) for key in ("gpu", "traced_gpu", "network_gpu")}
        clusters = {"cluster": machine.cluster, "planned": machine.planned, "asked": machine.asked}
        return Machine(link_speed=machine.link_speed).but(**gpus, **clusters)

    def _gpu(self, gpu: Gpu | None) -> Gpu | None:
        """Return one of our GPUs as it is, and of the user's own only what ASTRA-sim's starter files need."""
        if gpu is None or gpu in known_gpus():
            return gpu
        return Gpu(
            name=self.names.numbered("gpu {}", gpu.name),
            sms=gpu.sms,
            memory_gb=gpu.memory_gb,
            memory_bandwidth=gpu.memory_bandwidth,
            tflops={dtype: gpu.tflops[dtype] for dtype in _DTYPES if dtype in gpu.tflops},
            link=gpu.link,
            gpus_per_node=gpu.gpus_per_node,
        )


def _numbers(shapes: list[Any]) -> list[Any]:
    return [_numbers(item) if isinstance(item, list) else item if type(item) is int else 0 for item in shapes]


def _device(device: DeviceProperties) -> DeviceProperties:
    gpu, is_guess = gpu_of(device)
    numbers: DeviceProperties = {key: device[key] for key in _DEVICE_NUMBERS if isinstance(device.get(key), int)}
    return numbers if gpu is None or is_guess else numbers | {"name": gpu.name}


def _memory(memory: Memory) -> Memory:
    parts = {part: memory.parts[part] for part in MEMORY_PARTS if part in memory.parts}
    return msgspec.structs.replace(memory, parts=parts)
