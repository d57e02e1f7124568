"""Turn PyTorch traces into Chakra graphs; check, replay and predict them.

Only the names in `__all__` are public. They load on first use, so that commands start quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from chakra_tools.convert.capture import capture
from chakra_tools.errors import ChakraError
from chakra_tools.results import Result

if TYPE_CHECKING:
    from chakra_tools.api.anonymize import anonymize
    from chakra_tools.api.dry_run import dry_run
    from chakra_tools.api.job import load, replay_job
    from chakra_tools.api.merged import merge
    from chakra_tools.api.plan import plan
    from chakra_tools.api.simulate import simulate
    from chakra_tools.convert.job.conversion import convert_job
    from chakra_tools.et.check_and_repair import check_job, repair_job
    from chakra_tools.hardware.cluster import Cluster
    from chakra_tools.predict.what_if import WhatIf

__all__ = [
    "ChakraError",
    "Cluster",
    "WhatIf",
    "anonymize",
    "capture",
    "check_job",
    "convert_job",
    "dry_run",
    "load",
    "merge",
    "plan",
    "repair_job",
    "replay_job",
    "simulate",
]

_HOMES = {
    "Cluster": "hardware.cluster",
    "WhatIf": "predict.what_if",
    "anonymize": "api.anonymize",
    "check_job": "et.check_and_repair",
    "convert_job": "convert.job.conversion",
    "dry_run": "api.dry_run",
    "load": "api.job",
    "merge": "api.merged",
    "plan": "api.plan",
    "repair_job": "et.check_and_repair",
    "replay_job": "api.job",
    "simulate": "api.simulate",
}
Result.presenter = "chakra_tools.api.notebook"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
