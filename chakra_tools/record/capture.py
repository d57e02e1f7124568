"""Record both traces of a training loop. PyTorch is imported here and nowhere else."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from chakra_tools.errors import ChakraError

GROUP_NOTE = "chakra_tools.group:"  # the annotation that names a call's group


class Recorder:
    """Call `step` at the end of each training step. The files are whole once the recorded steps are over."""

    def __init__(self, host_trace: str, device_trace: str, step: Callable[[], None]) -> None:
        self.host_trace = host_trace
        self.device_trace = device_trace
        self._step = step

    def step(self) -> None:
        self._step()


@contextlib.contextmanager
def capture(
    folder: str | os.PathLike[str], *, skip: int = 0, steps: int | None = None, rank: int | None = None
) -> Iterator[Recorder]:
    """Write host.<rank>.json and device.<rank>.json in `folder`.

    The first `skip` steps are left out, and `steps` are recorded; by default, all that the block runs.
    Enter it after `init_process_group`.
    """
    if skip < 0 or (steps is not None and steps < 1):
        raise ValueError("skip must be 0 or more, and steps 1 or more")
    import inspect

    import torch
    from torch import profiler

    if "execution_trace_observer" not in inspect.signature(profiler.profile).parameters:
        raise ChakraError(
            f"capture needs PyTorch 2.3 or later, and this is {torch.__version__}.", "Use torch.profiler itself."
        )
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if rank is None:
        rank = torch.distributed.get_rank() if distributed else int(os.environ.get("RANK", "0"))
    os.makedirs(folder, exist_ok=True)
    host, device = (os.path.join(folder, f"{kind}.{rank}.json") for kind in ("host", "device"))
    with contextlib.suppress(FileNotFoundError):
        os.remove(device)  # an earlier run's would pair with the new host trace
    observer = profiler.ExecutionTraceObserver()
    observer.register_callback(host)
    notes = contextlib.ExitStack()

    def action(step: int) -> Any:
        if step < skip:
            return profiler.ProfilerAction.WARMUP if step == skip - 1 else profiler.ProfilerAction.NONE
        if steps is None or step < skip + steps - 1:
            return profiler.ProfilerAction.RECORD
        return profiler.ProfilerAction.RECORD_AND_SAVE if step == skip + steps - 1 else profiler.ProfilerAction.NONE

    def save(profile: Any) -> None:
        notes.close()
        observer.unregister_callback()  # stop() alone leaves the file unterminated
        profile.export_chrome_trace(device)

    profile = profiler.profile(
        schedule=action,
        on_trace_ready=save,
        record_shapes=True,
        execution_trace_observer=observer,
        experimental_config=torch._C._profiler._ExperimentalConfig(enable_cuda_sync_events=True),
    )
    try:
        if distributed:
            notes.enter_context(_groups_noted(torch))
        with profile:
            yield Recorder(host, device, profile.step)
    finally:
        notes.close()
        observer.unregister_callback()
        if not os.path.exists(device):
            with contextlib.suppress(FileNotFoundError):
                os.remove(host)
            warnings.warn(f"Nothing was recorded: the block ended within the {skip} skipped steps.", stacklevel=3)


@contextlib.contextmanager
def _groups_noted(torch: Any) -> Iterator[None]:
    """Gloo records no group. A kernel in front of each c10d operator sees every call, also DDP's from C++."""
    import inspect

    groups = torch.distributed.distributed_c10d._world.pg_map
    if not any("gloo" in torch.distributed.get_backend_config(group) for group in groups):
        yield
        return
    if "with_keyset" not in inspect.signature(torch.library.Library.impl).parameters:
        warnings.warn("Before PyTorch 2.4, the group of each Gloo call cannot be recorded.", stacklevel=2)
        yield
        return
    library = torch.library.Library("c10d", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def noting(operator: Any, place: int) -> Callable[..., Any]:
        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if keys.has(torch._C.DispatchKey.CPU):
                group = torch.distributed.ProcessGroup.unbox(args[place])
                with torch.profiler.record_function(GROUP_NOTE + group.group_name):
                    pass
            return operator.redispatch(keys & below, *args, **kwargs)

        return call

    try:
        for schema in torch._C._jit_get_all_schemas():
            names = [argument.name for argument in schema.arguments]
            if schema.name.startswith("c10d::") and "process_group" in names:
                name = schema.name.removeprefix("c10d::")
                operator = getattr(torch.ops.c10d, name).default
                library.impl(name, noting(operator, names.index("process_group")), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
