"""Turn PyTorch traces into Chakra graphs; check, replay and predict them.

Only the names in `__all__` are public. They load on first use, so that commands start quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from chakra_tools.capture import capture
from chakra_tools.errors import ChakraError

if TYPE_CHECKING:
    from chakra_tools.job.astra import Cluster
    from chakra_tools.job.checking import check_job
    from chakra_tools.job.conversion import convert_job
    from chakra_tools.job.repair import repair_job
    from chakra_tools.whatif.prediction import WhatIf, replay_job

__all__ = ["ChakraError", "Cluster", "WhatIf", "capture", "check_job", "convert_job", "repair_job", "replay_job"]

_HOMES = {
    "Cluster": "job.astra",
    "WhatIf": "whatif.prediction",
    "check_job": "job.checking",
    "convert_job": "job.conversion",
    "repair_job": "job.repair",
    "replay_job": "whatif.prediction",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
