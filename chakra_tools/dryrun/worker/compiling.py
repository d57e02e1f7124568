"""torch.compile runs as far as AOTAutograd, which decides what backward saves. `fusion` stands for Inductor.

AOTAutograd takes most of a compiled script's time, so a rank reuses what an earlier one made of the same graph.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._ops import OpOverload

from chakra_tools.dryrun.messages import AskCompiled, Compiled
from chakra_tools.dryrun.worker.collectives import Tell
from chakra_tools.dryrun.worker.compiled_graph import CompiledGraph, Runtime
from chakra_tools.hardware.host_costs import Launcher
from chakra_tools.memory import collector_paused

_CACHE_SETTINGS = (
    "enable_autograd_cache",
    "force_autograd_cache",
    "bundled_autograd_cache",
    "force_non_lazy_backward_lowering",
)


def replace_inductor(runtime: Runtime, tell: Tell | None) -> None:
    """Compile for the dry run, whichever of PyTorch's own compilers is named. With `tell`, ranks share their graphs."""
    compiled = partial(_compiled, runtime, _SharedGraphs(runtime, tell) if tell else None)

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


def _compiled(runtime: Runtime, shared: _SharedGraphs | None, launcher: Launcher, graph: Any, inputs: Any) -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    runtime.log.notes.say("guessed", "compiled", "compiled code is taken to fuse all that it can between matmuls")
    backend = aot_autograd(
        fw_compiler=partial(CompiledGraph, runtime, launcher, False),
        inference_compiler=partial(CompiledGraph, runtime, launcher, True),
        decompositions=select_decomp_table(),
        partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )
    key = _key_of(launcher, graph, inputs) if shared else None
    if shared is None or key is None:
        return backend(graph, inputs)
    shared.key = key
    try:
        with torch._functorch.config.patch(dict.fromkeys(_CACHE_SETTINGS, True)):
            return backend(graph, inputs)
    finally:
        shared.key = None


def _key_of(launcher: Launcher, graph: Any, inputs: Any) -> str | None:
    """Return a digest of all that decides what AOTAutograd makes of a graph, apart from the number of the rank's GPU.

    It is None where that cannot be seen: for dynamic shapes, tensor subclasses, subgraphs and opaque functions.
    """
    if not all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in inputs):
        return None
    if torch._dynamo.config.compiled_autograd or any(node.op == "get_attr" for node in graph.graph.nodes):
        return None
    examples = (node.meta.get("example_value") for node in graph.graph.nodes)
    if torch._C._autograd._top_saved_tensors_default_hooks(True) or any(map(_is_dynamic, examples)):
        return None
    try:
        autograd_cache.check_cacheable(graph)
    except autograd_cache.BypassAOTAutogradCache:
        return None

    storages: dict[int, int] = {}  # so that inputs which share one are told from others
    described = [
        (
            (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device),
            (tensor.requires_grad, tensor.is_leaf, tensor.is_inference()),
            storages.setdefault(tensor.untyped_storage()._cdata, len(storages)),
        )
        for tensor in inputs
    ]
    cuda = torch.backends.cuda
    settings = (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cuda", "cpu")],
        (cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        torch._C._get_sdp_priority_order(),
        torch._functorch.config.save_config_portable(),
        [node.meta.get("custom") for node in graph.graph.nodes],
    )
    text = f"{launcher} {graph.code} {described} {settings}"
    if own := _own_device():
        text = text.replace(repr(own), "own").replace(f"'{own}'", "own")
    return hashlib.sha256(text.encode()).hexdigest()


def _is_dynamic(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return any(isinstance(side, torch.SymInt) for side in example.shape)
    return isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)


def _own_device() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


class _SharedGraphs:
    """It takes the place of the key and the files of AOTAutograd's cache. The launcher holds the entries."""

    def __init__(self, runtime: Runtime, tell: Tell) -> None:
        self.key: str | None = None  # of the graph that is being compiled
        self._runtime = runtime
        self._tell = tell
        autograd_cache.autograd_cache_key = self._current_key
        autograd_cache.AOTAutogradCache._lookup = self._load
        autograd_cache.AOTAutogradCache.save = self._save

    def _current_key(self, *_: Any, **__: Any) -> tuple[str, list[str]]:
        if self.key is None:  # the script has turned the cache on itself
            raise autograd_cache.BypassAOTAutogradCache("a dry run shares only the graphs that it has a key for")
        return self.key, []

    def _save(self, key: str, entry: Any, **_: Any) -> None:
        own = _own_device()

        def name_of(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                raise pickle.PicklingError("a constant may differ from rank to rank")
            if isinstance(value, OpOverload):
                return value.namespace, value._opname, value._overloadname
            if value is self._runtime:
                return "runtime"
            return "device" if isinstance(value, torch.device) and value == own else None

        entry.serialized_bw_module = None  # only compiled autograd reads it
        data = io.BytesIO()
        pickler = pickle.Pickler(data)
        pickler.persistent_id = name_of  # type: ignore[method-assign]
        try:
            pickler.dump(entry)
        except (pickle.PicklingError, TypeError, AttributeError):  # each rank then compiles it for itself
            return
        self._tell(Compiled(key, data.getvalue()))

    def _load(self, key: str, *_: Any) -> tuple[Any, bytes] | None:
        data = self._tell(AskCompiled(key))
        if data is None:
            return None

        def named(name: Any) -> Any:
            if isinstance(name, tuple):
                namespace, packet, overload = name
                return getattr(getattr(getattr(torch.ops, namespace), packet), overload)
            return self._runtime if name == "runtime" else _own_device()

        unpickler = pickle.Unpickler(io.BytesIO(data))
        unpickler.persistent_load = named  # type: ignore[method-assign]
        return unpickler.load(), data
