"""The questions that the planner asks of a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod

from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning.architecture import Architecture
from chakra_tools.planning.functions import Functions
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.predict.program.timer import TimedKernel, Timer


class Framework(ABC):
    """It holds no state. `whole` counts the parameters that a rank computes with, and `owned` those that it updates."""

    functions: type[Functions]  # writes its layers' operators
    call_ns: int  # the Python around each kernel and collective, beyond PyTorch's own
    sharding_ns: int = 0  # and around each of data parallelism's collectives
    masks_documents: bool = False  # whatever the user asks
    reduces_by_chunk: bool  # a pipeline's chunk reduces its gradients after its last backward pass, and not during it
    trains_mtp: bool  # the layers for multi-token prediction
    overlaps_dp: bool  # whatever the user asks
    overlaps_tp: bool = False
    compiles: bool = False  # with torch.compile, unless the user says otherwise
    expands_segments: bool = False  # its allocator then strands no blocks in its cache
    reduction_dtype: str = "float32"  # of the gradients

    def for_job(self, training: Training, layout: Layout) -> Framework:
        """Return the way in which it runs this layout, where it has several."""
        return self

    def as_it_runs(self, kernel: TimedKernel, training: Training, timer: Timer) -> TimedKernel:
        """Return a kernel's time and its uncertainty in this framework, given those of the hardware model."""
        return kernel

    # Its layouts.

    @abstractmethod
    def default_attention(self, gpu: Gpu) -> str:
        """Return the backend of attention that it takes unless told otherwise."""

    @abstractmethod
    def useful_recomputation(self, training: Training) -> tuple[str, ...]:
        """Return the kinds of recomputation that are worth a search."""

    @abstractmethod
    def why_not_sharded(self, training: Training, tp: int, pp: int, ep: int) -> str | None:
        """Return its own rule that these degrees break, if there is one."""

    def why_not_in_context(self, training: Training, tp: int, cp: int) -> str | None:
        """Return its own rule that this context parallelism breaks, if there is one."""
        return None

    @abstractmethod
    def why_not_scheduled(self, training: Training, pp: int, virtual_stages: int, microbatches: int) -> str | None:
        """Return its own rule that this pipeline breaks, if there is one."""

    @abstractmethod
    def layers_of_chunks(self, model: Architecture, chunks: int) -> list[int]:
        """Return how many layers each chunk of a pipeline gets."""

    def has_bare_ends(self, model: Architecture, chunks: int) -> bool:
        """Tell whether the embedding and the head each get a chunk with no layer."""
        return False

    # Its data parallelism.

    @abstractmethod
    def reshards(self, layout: Layout, is_head: bool) -> bool:
        """Tell whether a block's weights are gathered for each pass, and its gradients reduced after each."""

    def gathered(self, shard: Tensor, training: Training) -> Tensor:
        """Return a rank's part of the weights as it is sent to the others."""
        return shard

    @abstractmethod
    def after_gather(self, whole: Tensor, ranks: int) -> list[OpSpec]:
        """Return the kernels that make weights usable, once that many ranks have gathered them."""

    @abstractmethod
    def before_reduction(self, whole: Tensor, ranks: int, layout: Layout) -> list[OpSpec]:
        """Return the kernels that prepare gradients for a reduction over that many ranks."""

    @abstractmethod
    def accumulation(self, whole: int, owned: int, layout: Layout) -> list[OpSpec]:
        """Return the kernels that add a microbatch's gradients to the earlier ones."""

    @abstractmethod
    def after_update(self, whole: int, state: Tensor) -> list[OpSpec]:
        """Return the kernels that follow AdamW's step on a float32 `state`."""

    # Its memory.

    @abstractmethod
    def lasting_bytes(self, whole: int, owned: int, training: Training, layout: Layout) -> dict[str, int]:
        """Return the bytes of the weights, the gradients and the optimizer's state."""

    @abstractmethod
    def buffer_bytes(self, layout: Layout, is_head: bool) -> int:
        """Return the further bytes that each of a block's parameters takes during that block's backward."""

    @abstractmethod
    def has_gradients_early(self, layout: Layout) -> bool:
        """Tell whether all gradients exist while the activations are at their peak."""

    # Its command line.

    @abstractmethod
    def launch_flags(self, training: Training, layout: Layout) -> list[str]:
        """Return the flags that start the job in this layout."""

    def environment(self, training: Training, layout: Layout) -> dict[str, str]:
        """Return the variables that the job needs."""
        return {}

    @abstractmethod
    def unflagged_settings(self, training: Training) -> list[str]:
        """Return what the plan assumes, and the framework has no flag for."""
