"""See every operator that the script calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from chakra_tools.dryrun.worker import attention, grouped_matmul, higher_order, short_cuts
from chakra_tools.dryrun.worker.calls import Dispatch, tensors_in, traits_of
from chakra_tools.dryrun.worker.collectives import FakeCollectives, kind_of
from chakra_tools.dryrun.worker.custom_operators import plain_body
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.steps import StepMarker
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.errors import ChakraError

_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_SMALL_ON_THE_HOST = 1 << 16  # elements; fewer cost the host no more than a view does
_aten = torch.ops.aten


class DryMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, log: Log, values: Values, collectives: FakeCollectives, steps: StepMarker | None) -> None:
        """Set the mode up. Without `steps` it records nothing, as on the threads that a script starts."""
        super().__init__()
        self.log = log
        self.values = values
        self.collectives = collectives
        self.steps = steps
        self._special: dict[Any, Callable[..., Any]] = {
            _aten.record_stream.default: lambda *_: None,
            _aten.is_pinned.default: lambda tensor, *_: values.life_of(tensor).is_pinned,
            _aten._pin_memory.default: self._pinned,
            _aten.scaled_dot_product_attention.default: self._attention,
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `hooks` has Dynamo skip our frames, which is much quicker

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE):  # DTensor or Dynamo is finding a shape
            return NotImplemented if _has_wrapper(types) else operator(*args, **kwargs)
        for kind in types:
            if kind.__torch_dispatch__ is not _NO_DISPATCH:
                self.log.subclass_operators += 1
                if short_cuts.is_elementwise_on_lists(operator):
                    with self:
                        return short_cuts.on_local_shards(operator, args, kwargs)
                return NotImplemented  # it comes back as operators on plain tensors
        if isinstance(operator, HigherOrderOperator):
            with self:
                return higher_order.run(operator, args, kwargs, self.values)
        if special := self._special.get(operator):
            return special(*args, **kwargs)
        traits = traits_of(operator)
        if traits.is_composite:
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if traits.only_relabels:
            return self._relabel(operator, args, kwargs)
        if not (traits.is_fusible or traits.is_arithmetic) and (body := plain_body(operator, args, kwargs)):
            return self._follow(body, args, kwargs)

        call = self.values.call_of(operator, args, kwargs, traits)
        if _is_on_meta(call):
            return self._on_meta(call)
        if traits.communicates:
            return self._communicate(call)
        return self._compute(call)

    def _follow(self, body: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a custom operator's body. The compiler cannot see into it, so nothing in it is fused."""
        log = self.log
        log.end_fused_kernel()
        fusion = log.fusion
        log.fusion = None
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            log.fusion = fusion

    def _relabel(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.log.launcher == "eager":
            self.log.free_operators += 1
        result = operator(*args, **kwargs)
        if operator is _aten.resize_.default:
            self.log.storages.resized(result.untyped_storage())
        return result

    def _pinned(self, tensor: torch.Tensor, *_: Any) -> Any:
        pinned = self.values.run(self.values.call_of(_aten.clone.default, (tensor,), {}))
        self.values.life_of(pinned).is_pinned = True
        return pinned

    def _attention(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return attention.scaled_dot_product_attention(*args, **kwargs)

    def _on_meta(self, call: Dispatch) -> Any:
        """Run the call on meta tensors.

        The script's own meta tensors stay so, as when it builds a model before it has shared it out.
        """

        def as_meta(tensor: torch.Tensor) -> torch.Tensor:
            return (
                tensor
                if tensor.is_meta
                else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            )

        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, as_meta, (call.args, call.kwargs))
        return call.operator(*args, **kwargs)

    def _communicate(self, call: Dispatch) -> Any:
        name = call.traits.name
        self.log.end_fused_kernel()
        if name == "_c10d_functional::wait_tensor":
            self.log.wait_for_inputs(call.inputs)
            return call.args[0]
        if name == "_c10d_functional::_wrap_tensor_autograd":
            return call.operator(*call.args)
        kind = kind_of(name)
        if kind is None:
            return self._compute(call)
        if self.steps:
            self.steps.before_operator(call)
        if call.operator.namespace == "c10d":
            return self.collectives.of_c10d(call, kind)
        if "batch_p2p" in name or kind in ("send", "recv"):
            raise ChakraError(
                "a dry run cannot follow functional sends", "Use torch.distributed's own isend and irecv."
            )
        return self.collectives.of_functional(call, kind)

    def _compute(self, call: Dispatch) -> Any:
        log = self.log
        traits = call.traits
        if self.steps is None or log.loading or log.is_muted:
            return self.values.run(call)
        if not traits.is_fusible:
            log.end_fused_kernel_before(call)
        if traits.is_arithmetic:
            self.steps.before_operator(call)
            if grouped_matmul.is_looped(call.operator, call.inputs):
                self._read_offsets(call)
        result = self.values.run(call)
        if call.kwargs.get("pin_memory"):
            self.values.life_of(result).is_pinned = True
        if log.is_on or log.fusion is not None:
            self._record(call, result)
        return result

    def _read_offsets(self, call: Dispatch) -> None:
        offsets = call.named()["offs"]
        if offsets is None:
            return
        self.log.wait_for_inputs([offsets])
        self.log.synchronise(call.traits.name, self.log.current)
        text = "a grouped matmul that is not in bfloat16 makes the host wait for its offsets, as on a real GPU"
        self.log.notes.say("inferred", "grouped_matmul_syncs", text)

    def _record(self, call: Dispatch, result: Any) -> None:
        log = self.log
        outputs = list(result) if type(result) is tuple else [] if result is None else [result]
        if call.shared.is_gpu_kernel and log.fusion is None:
            self._launch(call, outputs)
            return
        output_tensors = tensors_in(outputs)
        touched = call.inputs + output_tensors
        is_on_gpu = any(tensor.numel() and self.values.life_of(tensor).is_on_gpu for tensor in touched)
        is_large = is_on_gpu or any(tensor.numel() >= _SMALL_ON_THE_HOST for tensor in touched)
        is_idle = call.traits.launches_nothing or not is_large
        place = "gpu" if is_idle else log.operator_infos.place_of(call, output_tensors)
        if log.fusion is not None and call.traits.is_fusible and is_on_gpu and place == "gpu":
            log.fusion.add(call, output_tensors)
            return
        if is_idle or not log.is_on:
            log.free_operators += 1
            return
        if place == "host":
            log.operator(call, outputs)
            return

        call.shared.is_gpu_kernel = place == "gpu" and not log.storages.cpu_is_gpu
        log.end_fused_kernel_before(call)
        self._launch(call, outputs)
        if place != "gpu" and not call.named().get("non_blocking"):
            log.synchronise(call.traits.name, log.current)

    def _launch(self, call: Dispatch, outputs: list[Any]) -> None:
        log = self.log
        log.wait_for_inputs(call.inputs)
        stream = log.current
        event_index = log.launch(log.operator(call, outputs), stream)
        if stream.is_unseen:
            for tensor in [*call.written(), *tensors_in(outputs)]:
                log.storages.life_of(tensor).pending = event_index


def _has_wrapper(types: Any) -> bool:
    return any(hasattr(kind, "__tensor_flatten__") for kind in types)


def _is_on_meta(call: Dispatch) -> bool:
    device = call.kwargs.get("device")
    if device is not None:
        return bool(device.type == "meta")
    return bool(call.inputs and call.inputs[0].is_meta)
