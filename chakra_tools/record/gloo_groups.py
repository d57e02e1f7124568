"""Note the group of each Gloo call, which PyTorch does not record."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

GROUP_NOTE = "chakra_tools.group:"  # the annotation that names a call's group


@contextlib.contextmanager
def groups_noted(torch: Any) -> Iterator[None]:
    """A kernel in front of each c10d operator sees every call, also DDP's from C++."""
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

    def noting(operator: Any, group_argument: int) -> Callable[..., Any]:
        def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if keys.has(torch._C.DispatchKey.CPU):
                group = torch.distributed.ProcessGroup.unbox(args[group_argument])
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
