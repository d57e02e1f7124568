"""See every operator that the script calls."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from chakra_tools.dryrun.worker.collectives import FakeCollectives, kind_of
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.operators import arguments_by_name, tensors_in, written_by
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.errors import ChakraError

_LAUNCHES_NOTHING = re.compile(
    r"aten::((new_)?empty\w*|_unsafe_view|unsafe_(split|chunk)\w*|_local_scalar_dense|set_|resize_|record_stream|"
    r"is_\w+|sym_\w+)$|_c10d_functional::(wait_tensor|_wrap_tensor_autograd)"
)
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_DEVICE = torch.ops.prim.device.default


@cache
def _is_free(operator: Any) -> bool:
    return bool(
        operator.is_view or torch.Tag.inplace_view in operator.tags or _LAUNCHES_NOTHING.match(operator._schema.name)
    )


class DryMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, log: Log, values: Values, collectives: FakeCollectives) -> None:
        super().__init__()
        self.log = log
        self.values = values
        self.collectives = collectives

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard against it is slow

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _DEVICE and type(args[0]) is FakeTensor and not args[0].fake_mode.in_kernel_invocation:
            return args[0].fake_device
        kwargs = kwargs or {}
        if any(kind is not FakeTensor and kind is not torch.Tensor for kind in types):
            if self.log.is_on:
                self.log.subclass_operators += 1
            return NotImplemented  # it comes back as operators on plain tensors
        if operator.namespace in ("prim", "profiler") or torch._C._get_dispatch_mode(_FAKE):  # DTensor, finding a shape
            return operator(*args, **kwargs)
        named = arguments_by_name(operator, args, kwargs)
        inputs = list(tensors_in(list(named.values())))
        device = named.get("device")
        is_meta = device.type == "meta" if device else any(tensor.is_meta for tensor in inputs[:1])
        if is_meta:
            return self._on_meta(operator, args, kwargs)
        kind = kind_of(operator._schema.name) if "c10d" in operator.namespace else None
        if kind and operator.namespace == "c10d":
            return self.collectives.of_c10d(operator, kind, named)
        if "batch_p2p" in operator._schema.name or kind in ("send", "recv"):
            raise ChakraError(
                "a dry run cannot follow functional sends", "Use torch.distributed's own isend and irecv."
            )
        result = self._run(operator, args, kwargs, named, inputs)
        if kind:
            self.collectives.of_functional(operator, kind, named, result)
        elif self.log.is_on and not self.log.loading:
            self._record(operator, named, inputs, result)
        for tensor in tensors_in(result):
            self.log.storages.life_of(tensor)
        return result

    def _on_meta(self, operator: Any, args: Any, kwargs: Any) -> Any:
        def as_meta(fake: FakeTensor) -> torch.Tensor:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")

        args, kwargs = torch.utils._pytree.tree_map_only(FakeTensor, as_meta, (args, kwargs))
        return operator(*args, **kwargs)

    def _run(self, operator: Any, args: Any, kwargs: Any, named: dict[str, Any], inputs: list[Any]) -> Any:
        if operator._schema.name == "_c10d_functional::wait_tensor":
            self._wait_for(inputs)
            return args[0]
        if "c10d" in operator.namespace:  # with real inputs it would call the fake backend, which gives wrong values
            return self.values.on_fakes(operator, args, kwargs, inputs)
        return self.values.run(operator, args, kwargs, named)

    def _wait_for(self, tensors: list[Any]) -> None:
        lives = map(self.log.storages.life_of, tensors)
        self.log.wait(self.log.current, [life.pending for life in lives if life.pending is not None])

    def _record(self, operator: Any, named: dict[str, Any], inputs: list[Any], result: Any) -> None:
        log = self.log
        outputs = []
        if isinstance(result, tuple):
            outputs = list(result)
        elif result is not None:
            outputs = [result]
        touched = [*inputs, *tensors_in(outputs)]
        if _is_free(operator) or not any(map(self._is_on_gpu, touched)):
            log.free_operators += 1
            return
        self._wait_for(inputs)
        event_index = log.launch(log.operator(operator, named, outputs), log.current)
        if log.current.is_unseen:
            for tensor in [*written_by(operator, named), *tensors_in(outputs)]:
                log.storages.life_of(tensor).pending = event_index

    def _is_on_gpu(self, tensor: Any) -> bool:
        """Known scalars, such as an optimizer's count of steps, live on the host."""
        return bool(tensor.numel() and (tensor.dim() or not self.values.are_known([tensor])))
