"""Make `torch.cuda` work on the pretend GPU: its C++ functions, and the kernels that PyTorch looks for."""

from __future__ import annotations

import ctypes
import os
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch.distributed.device_mesh import DeviceMesh

from chakra_tools.dryrun.pretend.shim import Action, Listener
from chakra_tools.dryrun.worker import attention
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.hardware.gpu import Gpu

_KEYS = torch._C.DispatchKey
# PyTorch calls these with all modes switched off, as when it builds a tensor from a list.
_CALLED_WITHOUT_MODES = ("copy_", "_local_scalar_dense", "fill_.Scalar", "zero_")
_libraries: list[Any] = []  # their kernels last as long as they do

_CUDA = 1  # as c10::DeviceType numbers it
_CUDA_VERSION = "12.8"
_NCCL_VERSION = (2, 27, 5)
_kept_alive: list[Any] = []


def register_kernels(shim: ctypes.PyDLL, values: Values, gpu: Gpu, attention_backend: str | None) -> None:
    def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return values.run(values.call_of(operator, args, kwargs))

    aten = torch.library.Library("aten", "IMPL")
    everything = torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a CUDA build's kernels
        everything.fallback(run, "CUDA")
        attention.choose_as_cuda(aten, "CUDA", gpu.capability, attention_backend, values.log.notes)
        for name in (*_CALLED_WITHOUT_MODES, "_fused_rms_norm", *_fused_on_cuda()):
            packet, _, overload = name.partition(".")
            aten.impl(name, partial(run, getattr(getattr(torch.ops.aten, packet), overload or "default")), "CUDA")
    _resize_storages(shim, values)


def _fused_on_cuda() -> list[str]:
    """Return the operators, such as silu_backward, that a device without a kernel of its own takes apart."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CompositeImplicitAutograd")) & set(registered("CPU"))
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def _resize_storages(shim: ctypes.PyDLL, values: Values) -> None:
    """Make the storages of the pretend GPU resizable and clonable.

    The Python binding of a storage does not go through the dispatcher, and has CUDA's code only in a CUDA build.
    """
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def resized(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        shim.resize_storage(storage._cdata, size)
        values.storages.resized(storage)
        return storage

    def cloned(storage: Any) -> Any:
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resized
    torch.UntypedStorage.clone = cloned


class PretendStream(torch.Stream):  # type: ignore[misc]
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> Any:
        if "stream_id" in identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda._get_device_index(device, optional=True)))

    def record_event(self, event: Any = None) -> Any:
        event = event or PretendEvent()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class PretendEvent(torch.Event):  # type: ignore[misc]
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, *_: Any, **__: Any) -> Any:
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


def switch_on(shim: ctypes.PyDLL, log: Log, gpu: Gpu, devices: int) -> None:
    listener = Listener(_listener(log))
    _kept_alive.append(listener)
    shim.pretend(min(devices, 127), listener)  # a device's index is one byte

    for name, function in (_of_devices(devices) | _of_streams(log) | _of_memory(log, gpu)).items():
        setattr(torch._C, name, function)
    _let_meshes_choose_the_device(log)
    cuda = torch.cuda
    cuda._initialized = True
    cuda._cached_device_count = devices
    cuda._exchange_device = torch._C._cuda_exchangeDevice
    cuda._maybe_exchange_device = torch._C._cuda_maybeExchangeDevice
    cuda._get_device_properties = lambda index: _properties(gpu, index)
    cuda._nvml_based_avail = lambda: False
    cuda.default_generators = tuple(torch.Generator(torch.device("cuda", index)) for index in range(devices))
    cuda.nccl.version = lambda: _NCCL_VERSION
    cuda.nvtx._nvtx = _DoesNothing()
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: log.is_capturing
    for owner in (cuda, cuda.streams, CudaInterface):
        owner.Stream = PretendStream
        owner.Event = PretendEvent
    torch.backends.cuda.is_built = lambda: True
    torch.backends.cudnn.version = lambda: None
    torch.version.cuda = torch.version.cuda or _CUDA_VERSION
    torch._C._set_cudnn_enabled(False)  # or composite operators would ask the real library which kernel to take
    torch._C._set_only_lift_cpu_tensors(True)
    torch._subclasses.fake_tensor.init_gpu_context = lambda device: None


def _let_meshes_choose_the_device(log: Log) -> None:
    """Let a DeviceMesh set the rank's device if the script has not used CUDA yet, as on a real GPU.

    The mesh asks whether CUDA is initialised, which the pretend GPU is from the start.
    """
    set_device = torch._C._accelerator_setDeviceIndex
    set_up = DeviceMesh._setup_world_group_and_device
    local_rank = int(os.environ["LOCAL_RANK"])
    has_chosen = False

    def choose(index: int) -> None:
        nonlocal has_chosen
        has_chosen = True
        set_device(index)

    def set_up_mesh(mesh: Any) -> Any:
        if mesh.device_type == "cuda" and not has_chosen and not log.storages.peak:
            choose(local_rank)
        return set_up(mesh)

    torch._C._accelerator_setDeviceIndex = choose
    DeviceMesh._setup_world_group_and_device = set_up_mesh


class _DoesNothing:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_, **__: 0


def _listener(log: Log) -> Callable[[int, int, int], int]:
    contents: dict[int, list[int]] = defaultdict(list)  # of each event: the work that it follows

    def listen(action: int, event: int, stream: int) -> int:
        log.end_fused_kernel()
        if action == Action.NEW_STREAM:
            return log.new_stream().number
        if action == Action.RECORD:
            contents[event] = log.streams[stream].content
        elif action == Action.BLOCK:
            log.wait(log.streams[stream], contents[event])
        elif action == Action.SYNC_EVENT:
            log.synchronise("Event.synchronize", events=contents[event])
        elif action == Action.SYNC_STREAM:
            log.synchronise("Stream.synchronize", log.streams[stream])
        else:
            log.synchronise("synchronize", *log.streams)
        return 0

    return listen


_CLOCK_KHZ = 1_980_000  # these two are an H100's; our files of GPUs have neither
_BUS_BITS = 5120


def _properties(gpu: Gpu, index: int) -> SimpleNamespace:
    major, _, minor = (gpu.capability or "9.0").partition(".")
    return SimpleNamespace(
        name=gpu.kineto_names[0] if gpu.kineto_names else gpu.name,
        major=int(major),
        minor=int(minor or 0),
        total_memory=gpu.reported_bytes,
        multi_processor_count=gpu.sms,
        uuid=uuid.UUID(int=index),
        gcnArchName="",
        is_integrated=0,
        is_multi_gpu_board=0,
        warp_size=32,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_multiprocessor=228 << 10,
        clock_rate=_CLOCK_KHZ,
        # Libraries work the memory's bandwidth out from these two, at two transfers a cycle.
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=round(gpu.memory_bandwidth * 1e6 / 2 / (_BUS_BITS / 8)),
        L2_cache_size=50 << 20,
        pci_bus_id=index,
        pci_device_id=0,
        pci_domain_id=0,
    )


def _of_devices(devices: int) -> dict[str, Any]:
    def set_device(index: int) -> None:
        if index >= devices:
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}; a node has {devices}")
        torch._C._accelerator_setDeviceIndex(index)

    def exchange_device(index: int) -> int:
        return -1 if index < 0 else int(torch._C._accelerator_exchangeDevice(index))

    return {
        "_cuda_getDeviceCount": lambda: devices,
        "_cuda_getDevice": lambda: torch._C._accelerator_getDeviceIndex(),
        "_cuda_setDevice": set_device,
        "_cuda_exchangeDevice": exchange_device,
        "_cuda_maybeExchangeDevice": lambda index: exchange_device(index),
        "_cuda_isInBadFork": lambda: False,
        "_cuda_hasPrimaryContext": lambda index: True,
        "_cuda_canDeviceAccessPeer": lambda *_: True,
        "_cuda_getArchFlags": lambda: None,
        "_cuda_getCompiledVersion": lambda: 12080,
        "_cuda_get_sync_debug_mode": lambda: 0,
        "_cuda_set_sync_debug_mode": lambda mode: None,
        "_cuda_sleep": lambda cycles: None,
        "_cuda_clearCublasWorkspaces": lambda: None,
    }


def _of_streams(log: Log) -> dict[str, Any]:
    def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
        log.end_fused_kernel()
        log.current = log.streams[stream_id]

    return {
        "_cuda_getCurrentStream": lambda index: (log.current.number, index, _CUDA),
        "_cuda_getCurrentRawStream": lambda index: log.current.number,
        "_cuda_getDefaultStream": lambda index: (0, index, _CUDA),
        "_cuda_setStream": set_stream,
        "_cuda_synchronize": lambda: log.synchronise("synchronize", *log.streams),
    }


def _of_memory(log: Log, gpu: Gpu) -> dict[str, Any]:
    """Return stand-ins for CUDA's memory statistics, which scripts log and sometimes decide by."""
    storages = log.storages

    def statistics(index: int) -> dict[str, Any]:
        sizes = {"current": storages.total, "peak": storages.peak, "allocated": 0, "freed": 0}
        nothing = dict.fromkeys(sizes, 0)
        pools = {
            name: {"all": sizes, "small_pool": nothing, "large_pool": sizes}
            for name in ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
        }
        return pools | {"num_alloc_retries": 0, "num_ooms": 0}

    def reset_peak(index: int) -> None:
        storages.peak = storages.total

    def free_and_total(index: int) -> tuple[int, int]:
        return max(0, gpu.reported_bytes - storages.total), gpu.reported_bytes

    torch.cuda.cudart = lambda: SimpleNamespace(
        cudaMemGetInfo=free_and_total, cudaProfilerStart=int, cudaProfilerStop=int
    )
    functions: dict[str, Any] = {
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_accelerator_setAllocatorSettings": storages.configure,
    }
    functions |= {"_cuda_memoryStats": statistics, "_accelerator_getDeviceStats": statistics}
    functions |= {"_cuda_resetPeakMemoryStats": reset_peak, "_accelerator_resetPeakStats": reset_peak}
    functions |= {"_accelerator_getMemoryInfo": free_and_total, "_cuda_memorySnapshot": lambda *_: {"segments": []}}
    for name in (
        "_cuda_emptyCache",
        "_accelerator_emptyCache",
        "_host_emptyCache",
        "_cuda_ipc_collect",
        "_cuda_resetAccumulatedMemoryStats",
        "_accelerator_resetAccumulatedStats",
        "_cuda_setMemoryFraction",
        "_cuda_record_memory_history",
    ):
        functions[name] = lambda *_, **__: None
    return functions
