"""A graph of AOTAutograd's as a plain list of calls, which runs quickly and can be sent to another rank."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload
from torch.fx.node import map_arg

from chakra_tools.dryrun.worker.evaluation import RepeatedGraph
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.fusion import FusedKernel
from chakra_tools.hardware.host_costs import Launcher

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Runtime(NamedTuple):
    """What a graph needs of the rank that runs it."""

    log: Log
    awaits_training: Callable[[], bool]


class _Value(NamedTuple):
    """An input of the graph, or the result of a call."""

    place: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    last_uses: list[int]  # the places of the values that no later call needs
    is_forward: bool  # a backward graph also holds the forward nodes that it computes again


class CompiledGraph(OutputCode):  # type: ignore[misc]
    def __init__(self, runtime: Runtime, launcher: Launcher, is_inference: bool, graph: Any, _: Any) -> None:
        self._boxed_call = True  # on the instance, since PyTorch's wrappers copy only its attributes
        self._runtime = runtime
        self._launcher = launcher
        self._calls = _calls_of(graph)
        self._may_repeat = is_inference and all(_is_pure(call.function) for call in self._calls[:-1])
        self._repeated: RepeatedGraph | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if not self._may_repeat:
            return self._run(inputs)
        self._repeated = self._repeated or RepeatedGraph(self._runtime.log, self._run, self._runtime.awaits_training)
        return self._repeated(inputs)

    def _run(self, inputs: list[Any]) -> Any:
        """Run the graph, and record its operators as fused kernels.

        It empties `inputs`, so that backward frees each saved tensor after its last use.
        """
        log = self._runtime.log
        outer = log.launcher, log.fusion
        log.count_views()
        log.launcher = self._launcher
        log.fusion = FusedKernel(log.storages)
        values = inputs.copy()
        inputs.clear()
        try:
            for call in self._calls:
                log.runs_forward_node = call.is_forward
                kwargs = _filled(call.kwargs, values) if call.kwargs else call.kwargs
                values.append(call.function(*_filled(call.args, values), **kwargs))
                del kwargs
                for place in call.last_uses:
                    values[place] = None
            return values.pop()
        finally:
            values.clear()  # before the kernel ends, since it writes only what is still alive
            log.end_fused_kernel()
            log.count_views()
            log.launcher, log.fusion = outer
            log.runs_forward_node = False

    def prepare_for_serialization(self) -> None:
        """Do nothing, since the calls are plain data already."""

    def post_compile(self, *_: Any) -> None:
        """Do nothing, since a graph that was received is ready to run."""


def _calls_of(graph: Any) -> list[_Call]:
    """Return a call for each node but the inputs. The last one returns the graph's outputs."""
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    others = [node for node in graph.graph.nodes if node.op != "placeholder"]
    places = {node: place for place, node in enumerate([*inputs, *others])}
    used_later: set[Any] = set()
    calls = []
    for node in reversed(others):
        last_uses = [places[used] for used in node.all_input_nodes if used not in used_later]
        used_later.update(node.all_input_nodes)
        args, kwargs = map_arg((node.args, node.kwargs), lambda used: _Value(places[used]))
        is_forward = node.meta.get("partitioner_tag") == "is_forward"
        calls.append(_Call(_function_of(node, graph), args, dict(kwargs), last_uses, is_forward))
    return calls[::-1]


def _function_of(node: Any, graph: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = node.target
    if node.op == "output":
        return _same
    if node.op == "get_attr":
        return partial(_same, operator.attrgetter(node.target)(graph))
    if node.op == "call_module":
        function = graph.get_submodule(node.target)
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)
    return function


def _same(value: Any) -> Any:
    return value


def _filled(argument: Any, values: list[Any]) -> Any:
    """Return the argument with each `_Value` in it replaced."""
    kind = type(argument)
    if kind is _Value:
        return values[argument.place]
    if kind is tuple:
        return tuple([_filled(item, values) for item in argument])
    if isinstance(argument, list):
        return [_filled(item, values) for item in argument]
    if isinstance(argument, dict):
        return {name: _filled(item, values) for name, item in argument.items()}
    if kind is slice:
        return slice(*_filled((argument.start, argument.stop, argument.step), values))
    if isinstance(argument, tuple) and hasattr(argument, "_fields"):
        return kind(*_filled(tuple(argument), values))
    return argument


def _is_pure(function: Any) -> bool:
    """Tell whether a call only computes new tensors, and neither changes its inputs nor gives their values."""
    if isinstance(function, OpOverload):
        return not function._schema.is_mutable and not _READS_VALUES.intersection(function.tags)
    return function is operator.getitem or getattr(function, "func", None) is _same
