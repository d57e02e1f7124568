"""Record collectives and transfers on the streams that NCCL would use. Only small integer tensors really travel."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _disable_current_modes

from chakra_tools.dryrun.guard.view import FileView
from chakra_tools.dryrun.messages import Ask, Peer, Post
from chakra_tools.dryrun.recorded import CollectiveCall
from chakra_tools.dryrun.worker.calls import Dispatch, tensors_in
from chakra_tools.dryrun.worker.event_log import Log, LoggedStream
from chakra_tools.dryrun.worker.layouts import on_cpu
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.errors import ChakraError
from chakra_tools.records import GRADIENTS, Group

_KINDS = {
    "all_?reduce": "all_reduce",
    "all_?gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_?to_?all": "all_to_all",
    "recv": "recv",
    **{kind: kind for kind in ("send", "broadcast", "barrier", "reduce", "gather", "scatter")},
}
_INPUTS = "input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors"
_OUTPUTS = "output", "outputs", "output_tensor", "output_tensors", "output_lists"
_LARGEST_MESSAGE = 1 << 22
Tell = Callable[[Any], Any]  # sends a message, and returns the answer to an Ask


@cache
def kind_of(name: str) -> str | None:
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, name)), None)


class _Future(torch.futures.Future):  # type: ignore[misc]
    """On CUDA, what is chained to a collective runs on a stream of its own."""

    log: Log
    stream: LoggedStream

    def then(self, callback: Callable[[Any], Any]) -> Any:
        before = self.log.current
        self.log.current = self.stream
        try:
            return _done(self.log, self.stream, callback(self))
        finally:
            self.log.current = before


def _done(log: Log, stream: LoggedStream, result: Any) -> _Future:
    future = _Future()
    future.log = log
    future.stream = stream
    future.set_result(result)
    return future


class _PendingCollective(dist.Work):  # type: ignore[misc]
    def __init__(
        self, collectives: FakeCollectives, stream: LoggedStream, outputs: list[Any], on_wait: Callable[[], None]
    ) -> None:
        super().__init__()
        self.collectives = collectives
        self.stream = stream
        self.outputs = outputs
        self.on_wait = on_wait

    def wait(self, timeout: Any = None) -> bool:
        if self.collectives.unawaited.pop(id(self), None):
            self.on_wait()
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def get_future(self) -> Any:
        self.collectives.unawaited.pop(id(self), None)
        return _done(self.collectives.log, self.stream, self.outputs)


class _NcclWithoutGpu:
    """Scripts make its options, which change nothing here."""

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()


class FakeCollectives:
    def __init__(self, log: Log, values: Values, tell: Tell, files: FileView) -> None:
        self.log = log
        self.values = values
        self.tell = tell
        self.files = files
        self.is_setting_up = True  # until the script enters its training loop
        self.is_spawned = False  # this rank is a child that the script has started
        self.groups: dict[str, Group] = {}
        self.unawaited: dict[int, _PendingCollective] = {}  # PyTorch holds only the C++ half of each
        self._streams: dict[object, LoggedStream] = {}
        self._latest: dict[str, int] = {}
        self._turns: Counter[object] = Counter()
        self._peers: set[int] = set()

    def use_fake_groups(self, rank: int, world: int) -> None:
        """Give the script fake process groups, whatever backend it names."""
        from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)

        new_group = c10d._new_process_group_helper

        def new_fake_group(
            size: int, group_rank: int, ranks: list[int], backend: str, store: Any, group_name: str, **options: Any
        ) -> Any:
            if not dist.is_initialized():  # a script that brings its own store needs no rendezvous
                self._compare_with_job(size, world)
            description = (options.get("group_desc") or "").replace("undefined", "")
            self.groups[group_name] = Group(group_name, size, tuple(ranks or range(size)), description)
            options |= {"backend_options": None, "device_id": None}
            group, group_store = new_group(size, group_rank, ranks, dist.Backend("fake"), store, group_name, **options)
            if group in c10d._world.pg_map:  # libraries decide by the backend's name
                name = "nccl" if str(backend) in ("fake", "undefined") else str(backend)
                c10d._world.pg_map[group] = (name, group_store)
            return group, group_store

        def rendezvous(url: str, asked_rank: int = -1, asked_world: int = -1, **_: Any) -> Any:
            self._compare_with_job(asked_world, world)
            return iter([(dist.HashStore(), rank, world)])

        c10d._new_process_group_helper = new_fake_group
        c10d.rendezvous = rendezvous

        # These would loop over all ranks, or time CUDA events that are not there.
        dist._verify_params_across_processes = lambda *_: None
        dist.Logger.set_runtime_stats_and_log = lambda logger: None
        if not self.log.storages.cpu_is_gpu:
            c10d._NCCL_AVAILABLE = True
            c10d.default_pg_nccl_timeout = c10d.default_pg_timeout  # or a CPU build warns that it has no NCCL
            dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = _NcclWithoutGpu

    def _compare_with_job(self, asked_world: int, world: int) -> None:
        """Refuse or warn if the script asks for another number of ranks than the job has."""
        if asked_world in (-1, world):
            return
        text = f"its process group has a world_size of {asked_world}, but --ranks is {world}"
        if self.is_spawned:
            raise ChakraError(text, f"Give --ranks {asked_world}, or change the script's world size.")
        self.log.notes.say("warning", "world_size_differs", f"the script may be meant for another job: {text}")

    def within_process(self, kind: str, group: Group, tensors: list[Any], size_bytes: int) -> None:
        """Record a collective among GPUs that one process drives, with the first of them as its root."""
        self.groups.setdefault(group.name, group)
        collective = CollectiveCall(kind, size_bytes, list(self.groups).index(group.name), local_peer=0)
        call = self.values.call_of(getattr(torch.ops.c10d, f"{kind}_").default, (tensors,), {})
        self.log.end_fused_kernel()
        self._record(call, collective, inputs=tensors, outputs=[], is_async=False)

    def of_c10d(self, call: Dispatch, kind: str) -> Any:
        named = call.named()
        group = self.groups[dist.ProcessGroup.unbox(named["process_group"]).group_name]
        inputs = list(tensors_in([named.get(name) for name in _INPUTS]))
        outputs = list(tensors_in([named.get(name) for name in _OUTPUTS]))
        if not outputs and kind not in ("send", "gather"):  # it works in place
            outputs = inputs
        collective = self._describe(kind, group, named, outputs if kind == "scatter" else inputs, outputs)
        receive = self._exchange(collective, group, named, inputs, outputs)
        self._share_files(kind, group)
        is_async = named.get("async_op", True)
        event, stream = self._record(call, collective, inputs=inputs, outputs=outputs, is_async=is_async)

        def on_wait() -> None:
            with _disable_current_modes():
                receive()
            self.log.wait(self.log.current, event)
            if kind == "barrier":
                self.log.synchronise("barrier", self.log.current)

        work = _PendingCollective(self, stream, outputs, on_wait)
        self.unawaited[id(work)] = work
        first_argument = next(iter(named.values()))
        results = [
            work.boxed() if "Work" in str(result.type) else first_argument for result in call.operator._schema.returns
        ]
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else None

    def _share_files(self, kind: str, group: Group) -> None:
        """Pass rank 0's files to the other ranks, if they meet at this collective.

        After a barrier, or any collective of the set-up, a rank may count on the files that rank 0 wrote.
        """
        is_meeting = kind == "barrier" or (self.is_setting_up and kind not in ("send", "recv"))
        if not is_meeting or group.size == 1 or 0 not in group.ranks:
            return
        group_number = list(self.groups).index(group.name)
        self._turns[kind, group_number] += 1
        collective = f"{kind} {self._turns[kind, group_number]} of group {group_number}"
        if dist.get_rank() == 0:
            self.files.give_changes(collective)
            self.tell(Post((collective,), None))
            return
        if kind == "barrier":  # rank 0 may still be running. Other collectives need not block, so they must not wait.
            self.tell(Ask(0, (collective,)))
        self.files.take_changes(collective)

    def of_functional(self, call: Dispatch, kind: str) -> Any:
        named = call.named()
        name = named["group_name"]
        group = self.groups[getattr(name, "group_name", name)]
        inputs = tensors_in(call.args[0])
        result, _ = self.values.blank_result(call)
        outputs = tensors_in(result)
        collective = self._describe(kind, group, named, inputs, outputs)
        if kind != "broadcast" and self._can_work_out(kind, named, inputs, outputs):
            for output in outputs:
                self.values.life_of(output).is_known = True
            self._as_if_all_alike(kind, group, named, inputs, outputs)
        else:
            for output in outputs:
                self.values.forget(output)
        self._record(call, collective, inputs=inputs, outputs=outputs, is_async=True)
        return result

    def _can_work_out(self, kind: str, named: dict[str, Any], inputs: list[Any], outputs: list[Any]) -> bool:
        is_small = all(output.numel() <= _LARGEST_MESSAGE for output in outputs)
        is_even = len(set(named.get("output_split_sizes") or map(torch.numel, outputs))) <= 1
        has_rule = kind in ("all_reduce", "all_gather") or (kind == "all_to_all" and is_even)
        return has_rule and is_small and self.values.are_known(inputs)

    def _describe(
        self, kind: str, group: Group, named: dict[str, Any], inputs: list[Any], outputs: list[Any]
    ) -> CollectiveCall:
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in inputs)
        collective = CollectiveCall(kind=kind, bytes=size_bytes, group=list(self.groups).index(group.name))
        collective.local_peer = next((named[name] for name in ("root_rank", "src", "dst") if name in named), -1)
        if kind in ("send", "recv"):
            if collective.local_peer < 0:
                raise ChakraError("it receives from any rank, and a dry run cannot tell from which", "Name the source.")
            collective.peer = group.ranks[collective.local_peer]
            collective.tag = named["tag"]
            if collective.peer not in self._peers:
                self._peers.add(collective.peer)
                self.tell(Peer(collective.peer))
        elif kind == "all_to_all":
            in_splits = _splits(inputs, named.get("input_split_sizes"))
            out_splits = _splits(outputs, named.get("output_split_sizes"))
            if len({*in_splits, *out_splits}) > 1:  # even splits say nothing new
                collective.in_splits = in_splits
                collective.out_splits = out_splits
        return collective

    def _record(
        self,
        call: Dispatch,
        collective: CollectiveCall,
        inputs: list[Any],
        outputs: list[Any],
        is_async: bool,
    ) -> tuple[list[int], LoggedStream]:
        log = self.log
        name = list(self.groups)[collective.group]
        is_transfer = collective.peer >= 0
        key = (name, collective.kind, collective.peer) if is_transfer else name
        if is_async and key not in self._streams:
            self._streams[key] = log.new_stream(is_unseen=True)
        stream = self._streams[key] if is_async else log.current
        is_on_host = not log.storages.cpu_is_gpu and inputs and not inputs[0].is_cuda and collective.kind != "barrier"
        if not log.is_on or (is_on_host and collective.bytes < _LARGEST_MESSAGE):  # Gloo's small ones cost little
            return [], stream
        if (
            collective.kind == "all_reduce"
            and is_async
            and call.operator.namespace == "c10d"
            and torch._C._current_autograd_node()
        ):
            log.storages.label(inputs, GRADIENTS)  # a bucket
        lives = list(map(log.storages.life_of, inputs + outputs))
        log.wait(stream, [*log.current.content, *(life.pending for life in lives if life.pending is not None)])
        if name in self._latest and not is_transfer:  # a group runs its collectives in order, on whatever stream
            log.wait(stream, [self._latest[name]])
        event = log.operator(call, [])
        event.collective = collective
        event_index = log.launch(event, stream)
        if not is_transfer:
            self._latest[name] = event_index
        if is_async:
            for life in lives[len(inputs) :]:
                life.pending = event_index
        return [event_index], stream

    def _exchange(
        self, collective: CollectiveCall, group: Group, named: dict[str, Any], inputs: list[Any], outputs: list[Any]
    ) -> Callable[[], None]:
        """Give real outputs their values, or forget them. Returns what is left to do when the call is awaited."""
        rank = dist.get_rank()
        are_known = self.values.are_known(inputs)
        if collective.kind in ("send", "recv", "broadcast") and _travels(inputs):
            sender = rank if collective.kind == "send" else group.ranks[collective.local_peer]
            route: tuple[object, ...] = (group.size,)
            if collective.peer >= 0:
                receiver = collective.peer if sender == rank else rank
                route = "to", collective.tag, receiver - sender
            self._turns[sender, route] += 1
            key = *route, self._turns[sender, route]
            if sender != rank:
                return partial(self._receive, Ask(sender, key), inputs[0])
            self.tell(Post(key, _bytes_of(inputs[0]) if are_known else None))
        elif self._can_work_out(collective.kind, named, inputs, outputs) and self.values.are_known(outputs):
            self._as_if_all_alike(collective.kind, group, named, inputs, outputs)
        elif collective.kind != "broadcast" or group.ranks[collective.local_peer] != rank:
            for output in outputs:
                self.values.forget(output)
        return lambda: None

    def _as_if_all_alike(
        self, kind: str, group: Group, named: dict[str, Any], inputs: list[Any], outputs: list[Any]
    ) -> None:
        if not self.is_setting_up:
            self.log.notes.say(
                "guessed", "values_alike", "small values that ranks exchange are taken to be alike on all"
            )
        operation = named.get("reduce_op", "")
        adds = operation == "sum" if isinstance(operation, str) else operation.op() == int(dist.ReduceOp.SUM)
        for index, output in enumerate(map(on_cpu, outputs)):
            source = on_cpu(inputs[index * len(inputs) // len(outputs)]).reshape(-1)
            if kind == "all_to_all":  # each peer sends what this rank would send to itself
                source = _part_for(group.ranks.index(dist.get_rank()), inputs, named.get("input_split_sizes"), group)
            elif kind == "all_reduce" and adds and source.dtype != torch.bool:
                source = source * group.size
            if source.numel():
                output.copy_(source.repeat(output.numel() // source.numel()).view(output.shape))

    def _receive(self, ask: Ask, buffer: torch.Tensor) -> None:
        data = self.tell(ask)
        if not data or len(data) != buffer.numel() * buffer.element_size():
            self.values.forget(buffer)
        else:
            on_cpu(buffer).copy_(torch.frombuffer(bytearray(data), dtype=buffer.dtype).view(buffer.shape))
            self.log.storages.life_of(buffer).is_known = True


def _part_for(peer: int, inputs: list[Any], rows: list[int] | None, group: Group) -> Any:
    parts = list(map(on_cpu, inputs))
    if len(parts) == 1:
        parts = parts[0].split(rows or len(parts[0]) // group.size)
    return parts[peer].reshape(-1)


def _travels(tensors: list[Any]) -> bool:
    """Tell whether the values are really sent. It uses only what the sender and the receiver can both see."""
    return len(tensors) == 1 and not tensors[0].is_floating_point() and 0 < tensors[0].numel() <= _LARGEST_MESSAGE


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return bytes(torch._C.TensorBase.numpy(on_cpu(tensor).contiguous()).tobytes())


def _splits(tensors: list[Any], rows: list[int] | None) -> tuple[int, ...]:
    """Return the bytes for each peer, from the split sizes or from a list of tensors."""
    sizes = tuple(tensor.numel() * tensor.element_size() for tensor in tensors)
    if rows:
        return tuple(count * sizes[0] // max(1, sum(rows)) for count in rows)
    return sizes if len(sizes) > 1 else ()
