"""torch.compile runs as far as AOTAutograd, which decides what backward saves. `fusion` stands for Inductor."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from chakra_tools.dryrun.worker.evaluation import RepeatedGraph, is_pure
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.fusion import FusedKernel
from chakra_tools.hardware.host_costs import Launcher
from chakra_tools.memory import collector_paused


def replace_inductor(log: Log, awaits_training: Callable[[], bool]) -> None:
    compiled = partial(_compiled, log, awaits_training)

    def compile_graph(wrapper: Any, graph: Any, inputs: Any, **_: Any) -> Any:
        return compiled("graph" if wrapper.config.get("triton.cudagraphs") else "compiled", graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph
    backends = sys.modules["torch._dynamo.backends.registry"]
    backends._lazy_import()
    backends._COMPILER_FNS["inductor"] = lambda graph, inputs, **_: compiled("compiled", graph, inputs)
    backends._COMPILER_FNS["cudagraphs"] = lambda graph, inputs, **_: compiled("graph", graph, inputs)
    torch._functorch.config.enable_autograd_cache = False
    _pause_collector_while_compiling()


def _pause_collector_while_compiling() -> None:
    """Keep Python's cycle collector from walking the growing graphs again and again."""
    frames = sys.modules["torch._dynamo.convert_frame"]
    compile_frame = frames._compile

    def paused(*args: Any, **kwargs: Any) -> Any:
        with collector_paused():
            return compile_frame(*args, **kwargs)

    frames._compile = paused  # type: ignore[attr-defined]


def _compiled(log: Log, awaits_training: Callable[[], bool], launcher: Launcher, graph: Any, inputs: Any) -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    log.notes.say("guessed", "compiled", "compiled code is taken to fuse all that it can between matmuls")

    def for_inference(graph: Any, inputs: Any) -> Any:
        run = _runner(log, launcher, graph, inputs)
        return RepeatedGraph(log, run, awaits_training) if is_pure(graph) else run

    backend = aot_autograd(
        inference_compiler=for_inference,
        fw_compiler=partial(_runner, log, launcher),
        decompositions=select_decomp_table(),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )
    return backend(graph, inputs)


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    """A backward graph also holds the forward nodes that it computes again."""

    def __init__(self, graph: Any, log: Log) -> None:
        super().__init__(graph)
        self._log = log

    def run_node(self, node: Any) -> Any:
        self._log.runs_forward_node = node.meta.get("partitioner_tag") == "is_forward"
        return super().run_node(node)


def _runner(log: Log, launcher: Launcher, graph: Any, _: Any) -> Callable[[list[Any]], Any]:
    def run(inputs: list[Any]) -> Any:
        """Run the compiled graph, and record its operators as fused kernels.

        It empties `inputs`, so that backward frees each saved tensor after its last use.
        """
        outer = log.launcher, log.fusion
        log.count_views()
        log.launcher = launcher
        log.fusion = FusedKernel(log.storages)
        try:
            interpreter = _Interpreter(graph, log)
            interpreter.extra_traceback = False
            return interpreter.boxed_run(inputs)
        finally:
            log.end_fused_kernel()
            log.count_views()
            log.launcher, log.fusion = outer
            log.runs_forward_node = False

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
