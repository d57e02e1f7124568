"""What the process that runs a script's ranks tells them, and what they tell it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from chakra_tools.dryrun.guard.settings import Changes
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu

MASK_UNKNOWN = "mask_unknown"
SHARED_HOST = "data_parallel_host"  # the key of the note that one process drives all ranks


class Script(NamedTuple):
    path: str
    args: tuple[str, ...]
    ranks: int
    gpus_per_node: int
    as_cuda: bool  # or else as the CPU would run it
    gpu: Gpu | None = None  # that it is predicted for
    sees_gpu: bool = True  # if not, or with no GPU, it sees no CUDA, and its CPU tensors count as the GPU's
    is_module: bool = False  # `path` is then a module's name
    skip: int | None = None  # these two overrule the steps that we or `capture` would choose
    steps: int | None = None
    earliest_step: int = 0  # that we may choose, since some rank has not settled before it
    expert_imbalance: float = 1.0
    attention: str | None = None  # the backend that overrules the script's choice
    rank_function: str | None = None  # the script starts a `Process` of this function for each rank

    @property
    def local_ranks(self) -> int:
        """The ranks on each node."""
        return min(self.gpus_per_node, self.ranks)


def mentions_capture(script: Script) -> bool:
    """Tell whether the script's own file names this package, and so will most likely mark its steps."""
    return not script.is_module and b"chakra_tools" in Path(script.path).read_bytes()


class Peer(NamedTuple):
    """It exchanges data with that rank."""

    rank: int


class Post(NamedTuple):
    """Small integers really travel: a pipeline's stages tell each other their shapes."""

    key: tuple[object, ...]
    data: bytes | None  # None where the sender does not have the values either


class Ask(NamedTuple):
    sender: int
    key: tuple[object, ...]


class Compiled(NamedTuple):
    """What AOTAutograd made of a graph, for the ranks that meet the same one later."""

    key: str
    data: bytes


class AskCompiled(NamedTuple):
    """It is answered at once, with None if no rank has compiled that graph yet."""

    key: str


class Finished(NamedTuple):
    program: bytes  # a `Program`, as MessagePack
    steps: range  # that it holds
    file_changes: Changes


class Unsettled(NamedTuple):
    """It will record no step before this one."""

    step: int


class Working(NamedTuple):
    """Where it has got to."""

    text: str


class ScriptFailure(NamedTuple):
    cause: str
    advice: str
    refused_paths: tuple[str, ...] = ()  # that the overlay did not let it change


class ChildStarted(NamedTuple):
    """The script has started a process, which may turn out to be a rank."""

    function: str


class StartsRanks(NamedTuple):
    """A process that the script has started acts as a rank does."""

    function: str  # that the process runs
    processes: int | None  # of that function, if it is known
    is_pooled: bool = False  # it takes its work from a queue, so it cannot be run in another's place

    def refusal(self, script: Script, subject: str) -> ChakraError:
        """Return the error for a script that starts another number of ranks than a node has."""
        advice = f"Give --ranks {self.processes}. For several such nodes, multiply that, and give --gpus-per-node."
        if self.processes and self.processes > script.gpus_per_node:
            advice = f"Give --ranks {self.processes} --gpus-per-node {self.processes}."
        return ChakraError(
            f"{subject} starts {self.processes} of its ranks itself, in {self.function}, "
            f"but --ranks {script.ranks} puts {script.local_ranks} on a node",
            advice,
        )


class UsesNoGpu(NamedTuple):
    """It computes on the CPU, although it sees a GPU."""
