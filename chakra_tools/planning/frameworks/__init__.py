"""What each training framework does differently. A new one is a module here, and an entry in FRAMEWORKS."""

from __future__ import annotations

from chakra_tools.planning.frameworks.base import Framework
from chakra_tools.planning.frameworks.bridge import MegatronBridge
from chakra_tools.planning.frameworks.megatron import Megatron
from chakra_tools.planning.frameworks.torchtitan import Torchtitan

FRAMEWORKS: dict[str, Framework] = {
    "megatron": Megatron(),
    "megatron-bridge": MegatronBridge(),
    "torchtitan": Torchtitan(),
}
