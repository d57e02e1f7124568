"""Fit the constants that come from whole steps, and judge them by leaving out each source in turn.

Three of them move the step. Each step is planned with the values in use, and once more with each of the three at
another value, and is taken to be linear in them. The fourth is what the range's high end allows for ranks that lag.
"""

import contextlib
import io
from itertools import product
from unittest.mock import patch

import msgspec
import numpy as np
import pandas as pd

from benchmarks import plans
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.hardware.uncertainty import RANK_LAG
from chakra_tools.planning.frameworks.megatron import Megatron

IN_USE = {
    "speed_spread": gpu_named("h100-sxm").speed_spread,
    "call_ns": Megatron.call_ns,
    "expert_overhead_ns": Megatron.expert_overhead_ns,
}
# Each begins with the value that we would take without these steps.
TRIED = {
    "speed_spread": np.arange(0, 0.1, 0.005).round(3).tolist(),
    "call_ns": range(90_000, 130_001, 10_000),
    "expert_overhead_ns": range(0, 1_500_001, 100_000),
}
LAGS = np.arange(0, 0.2, 0.01)
COVERAGE = 0.9
COLUMNS = ["error", "low", "high"]


def steps_with(speed_spread: float, **of_megatron: int) -> pd.DataFrame:
    """Plan all measured steps. A100s keep the spread that was measured on them."""
    planned = plans.planned

    def with_spread(model, real_ms, gpu, **settings):
        gpu = gpu_named(gpu)
        if gpu.speed_spread == IN_USE["speed_spread"]:
            gpu = msgspec.structs.replace(gpu, speed_spread=speed_spread)
        return planned(model, real_ms, gpu=plans.as_file(msgspec.to_builtins(gpu)), **settings)

    silence = contextlib.redirect_stdout(io.StringIO())
    with patch.object(plans, "planned", with_spread), patch.multiple(Megatron, **of_megatron), silence:
        tables = [part().assign(source=name) for name, part in plans.SOURCES.items()]
    return pd.concat(tables, ignore_index=True)


class Steps:
    """All measured steps, as functions of the constants."""

    def __init__(self) -> None:
        in_use = steps_with(**IN_USE)
        self.sources = in_use.source.to_numpy()
        self._in_use = in_use[COLUMNS].to_numpy()
        self._slopes = {
            name: (self._in_use - steps_with(**IN_USE | {name: tried[0]})[COLUMNS].to_numpy())
            / (IN_USE[name] - tried[0])
            for name, tried in TRIED.items()
        }

    def _with(self, constants: dict[str, float]) -> np.ndarray:
        return self._in_use + sum(self._slopes[name] * (value - IN_USE[name]) for name, value in constants.items())

    def judged(self, constants: dict[str, float], lag: float) -> pd.DataFrame:
        error, low, high = self._with(constants).T
        real = 1 / (1 + error)
        high = high + lag - RANK_LAG
        return pd.DataFrame({"error": error, "holds": (low <= real) & (real <= high), "width": high - low})

    def fit(self, sources: list[str]) -> tuple[dict[str, float], float]:
        """Return the constants with the least error, sources counting alike, and the least lag that covers enough."""
        weights = sum((self.sources == source) / np.sum(self.sources == source) for source in sources)
        candidates = [dict(zip(TRIED, values, strict=True)) for values in product(*TRIED.values())]
        best = min(candidates, key=lambda constants: weights @ np.abs(self._with(constants)[:, 0]))
        enough = (lag for lag in LAGS if self.judged(best, lag).holds[weights > 0].mean() >= COVERAGE)
        return best, next(enough, LAGS[-1])


def describe(name: str, steps: pd.DataFrame) -> None:
    plans.summary(name, steps.error)
    print(f"  The range holds {steps.holds.sum()} ({steps.holds.mean():.0%}), and is {steps.width.median():.1%} wide")


def main() -> None:
    steps = Steps()
    held_out = []
    for source in plans.SOURCES:
        constants, lag = steps.fit([other for other in plans.SOURCES if other != source])
        held_out.append(steps.judged(constants, lag)[steps.sources == source])
        describe(source, held_out[-1])
        print(f"  The others gave {constants} and a lag of {lag:.2f}")
    describe("All, each left out", pd.concat(held_out))
    print("Fitted to all: {} and a lag of {:.2f}".format(*steps.fit(list(plans.SOURCES))))
    print(f"In use: {IN_USE} and a lag of {RANK_LAG}")


if __name__ == "__main__":
    main()
