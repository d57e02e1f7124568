"""One rank's nodes, as if its calls took no time."""

from __future__ import annotations

from collections import defaultdict

from chakra_tools.convert.cost import give_least_cost
from chakra_tools.dryrun import times
from chakra_tools.dryrun.program import NO_EVENT, Collective, Event
from chakra_tools.dryrun.timer import Timed, Timer
from chakra_tools.hardware.gpu import as_device
from chakra_tools.model.comm import CommOp
from chakra_tools.model.info import Account, Info, Kernel
from chakra_tools.model.kinds import COMM_WAIT, CPU_DEVICE, END, HOST_WAIT, LAUNCH, STREAM_WAIT, WAIT
from chakra_tools.model.node import Edge, Graph, Node, step_numbers
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.records import Group, Memory, Operator, Profiling, Signature, Site
from chakra_tools.traces import events as kinds

_THREAD, _FIRST_STREAM = 1, 7  # as Kineto numbers the default one
_NO_TENSORS = Signature()


class _Builder:
    def __init__(self, timed: Timed, timer: Timer) -> None:
        self.program, self.work, self.timer = timed.program, timed.work, timer
        self.nodes: list[Node] = []
        self.of_event: list[Node] = []
        self.launched: dict[int, Node] = {}  # by event
        self.tails: dict[int, Node] = {}  # by stream
        self.last: Node | None = None
        self.clock = 0

    def add(self, place: int, event: Event) -> None:
        parent = None if event.parent == NO_EVENT else self.of_event[event.parent]
        form = self.program.forms[event.form] if event.form >= 0 else None
        is_operator = form or event.awaits is not None or event.name.startswith(BACKWARD_PREFIX)
        if self.timer.on_host and not event.call and event.stream is not None:
            self._block(
                "[wait]", WAIT, COMM_WAIT, [*map(self.launched.get, event.after), self.tails.pop(0, None)], parent
            )
        node = self._on_host(
            event.name, kinds.OPERATOR if is_operator else kinds.ANNOTATION, times.host_ns(event, form), parent
        )
        node.payload = Operator(node.id, event.name, 0, node.id, 0, event.sequence, b"[]", b"[]", _NO_TENSORS)
        self.of_event.append(node)
        if form:
            node.payload = times.operator_of(form, event, node.id)
            self._launch(place, event, node)
        elif event.awaits is not None and self.timer.on_host:
            self._block("[wait]", WAIT, COMM_WAIT, list(map(self.launched.get, event.awaits)), node)
        elif event.awaits is not None:
            self._block(
                "cudaStreamSynchronize", kinds.SYNC, HOST_WAIT, list(map(self.launched.get, event.awaits)), node
            )
        while place != NO_EVENT:
            self.of_event[place].inclusive = self.clock - self.of_event[place].start
            place = self.program.events[place].parent

    def _on_host(self, name: str, role: str, stated: int, parent: Node | None) -> Node:
        duration = max(1, round(stated * self.timer.host_scale))
        node = Node(len(self.nodes) + 1, name, role, True, _THREAD, self.clock, duration, duration, duration)
        node.parents, node.after = ((one.id,) if one else () for one in (parent, self.last))
        self.nodes.append(node)
        self.last, self.clock = node, self.clock + duration
        return node

    def _block(self, name: str, role: str, kind: str, sources: list[Node | None], parent: Node | None) -> None:
        if awaited := [source for source in sources if source]:
            node = self._on_host(name, role, times.SYNC * (role == kinds.SYNC), parent)
            node.edges = tuple(Edge(source.id, kind) for source in awaited)
            self.clock = max(node.start, *(source.end for source in awaited)) + node.duration
            node.inclusive = self.clock - node.start

    def _launch(self, place: int, event: Event, operator: Node) -> None:
        on_host, stream = self.timer.on_host, event.stream or 0
        if on_host and not event.call:
            operator.duration += self.work[event.form].ns
            self.clock += self.work[event.form].ns
            return
        launch = operator if on_host else self._on_host("cudaLaunchKernel", kinds.LAUNCH, times.LAUNCH, operator)
        sources, tail = [self.launched[at] for at in event.after if at in self.launched], self.tails.get(stream)
        start = max([self.clock, *(source.end for source in sources), tail.end if tail else 0])
        node = Node(
            len(self.nodes) + 1, "", kinds.SPAN if on_host else kinds.KERNEL, False, _FIRST_STREAM + stream, start
        )
        node.parents, node.after, node.device = (operator.id,), (tail.id,) if tail else (), CPU_DEVICE * on_host
        node.edges = Edge(launch.id, LAUNCH), *(Edge(source.id, STREAM_WAIT) for source in sources)
        if event.call:
            node.name, node.comm, node.duration = (
                f"{'gloo' if on_host else 'nccl'}:{event.call.kind}",
                self._comm(event.call),
                1,
            )
            node.comm.issued_by = operator.id
        else:
            cost, node.duration, _ = self.work[event.form]
            node.name = f"{event.name.partition('::')[2]} ({cost.dtype})"
            node.kernel = Kernel(cost.family, cost.dtype.replace("tf32", "float32"))
            node.num_ops, node.tensor_size = cost.flops or max(2, cost.bytes // 8), cost.bytes
        give_least_cost(node)
        node.inclusive = node.exclusive = node.duration
        self.nodes.append(node)
        self.launched[place] = self.tails[stream] = node

    def _comm(self, call: Collective) -> CommOp:
        comm = CommOp(call.kind, call.bytes, self.program.groups[call.group].name, peer=call.peer, channel=call.tag)
        comm.local_peer, comm.in_splits, comm.out_splits = call.local_peer, call.in_splits, call.out_splits
        return comm

    def close(self) -> int:
        followed = {source for node in self.nodes for source in (*node.after, *(edge.source for edge in node.edges))}
        last = [node for node in self.nodes if node.id not in followed]
        end = max(self.clock, *(node.end for node in last))
        self.nodes.append(
            Node(len(self.nodes) + 1, "[end]", END, True, _THREAD, end, after=tuple(node.id for node in last))
        )
        return end


def graph_of(timed: Timed, timer: Timer, world: int) -> Graph:
    builder, program, sites = _Builder(timed, timer), timed.program, defaultdict(list)
    for place, event in enumerate(program.events):
        builder.add(place, event)
        if event.site:
            sites[program.sites[event.site]].append(builder.of_event[-1].id)
    used, memory = {event.call.group for event in program.events if event.call}, program.memory
    curve = [(builder.of_event[min(event, len(program.events) - 1)].id, size) for event, size in memory.curve]
    info = Info(
        origin=0,
        profiled=builder.close(),
        rank=program.rank,
        world_size=world,
        groups=[
            Group(one.name, one.size, one.ranks, one.description)
            for one in map(program.groups.__getitem__, sorted(used))
        ],
        account=Account(device_events=len(builder.launched), notes=program.notes),
        devices=[as_device(timer.gpu)] if timer.gpu else [],
        profiling=Profiling(removed=True),
        sites=[Site(*site, nodes) for site, nodes in sites.items()],
        memory=Memory(memory.found_by, memory.peak, curve, memory.parts),
        steps=step_numbers(builder.nodes),
    )
    return Graph(info, builder.nodes)
