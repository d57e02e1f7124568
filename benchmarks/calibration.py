"""Fit the two constants that come from whole steps, and judge them by leaving out each source in turn.

They are the `speed_spread` of Hopper and Blackwell, and the share of that lag which a job may be spared. Each step is
planned with two spreads, and is taken to be linear in between.
"""

import contextlib
import io

import msgspec
import numpy as np
import pandas as pd

from benchmarks import plans
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.hardware.uncertainty import LAG_SPARED
from chakra_tools.predict.modelled_collectives import slowest_gpu_factor

SPREADS = np.arange(0, 0.1, 0.005)
SHARES = np.arange(0, 1.01, 0.1)
COVERAGE = 0.9
IN_USE = gpu_named("h100-sxm").speed_spread


def steps_with(spread: float) -> pd.DataFrame:
    """Plan all measured steps. A100s keep the spread that was measured on them."""
    planned = plans.planned

    def with_spread(model, real_ms, gpu, **settings):
        gpu = gpu_named(gpu)
        if gpu.speed_spread == IN_USE:
            gpu = msgspec.structs.replace(gpu, speed_spread=spread)
        figures = planned(model, real_ms, gpu=plans.as_file(msgspec.to_builtins(gpu)), **settings)
        return figures | {"lag": slowest_gpu_factor(gpu, settings["ranks"])}

    plans.planned = with_spread
    with contextlib.redirect_stdout(io.StringIO()):
        tables = [part().assign(source=name) for name, part in plans.SOURCES.items()]
    plans.planned = planned
    return pd.concat(tables, ignore_index=True)


def judged(none: pd.DataFrame, in_use: pd.DataFrame, spread: float, share: float) -> pd.DataFrame:
    columns = ["error", "low", "high", "lag"]
    steps = none[columns] + (in_use[columns] - none[columns]) * spread / IN_USE
    real = 1 / (1 + steps.error)
    low = steps.low * steps.lag ** (LAG_SPARED - share)
    return steps.assign(source=none.source, holds=(low <= real) & (real <= steps.high), width=steps.high - low)


def fit(none: pd.DataFrame, in_use: pd.DataFrame) -> tuple[float, float]:
    """Return the spread with the least error, each source counting alike, and the least share that covers enough."""
    spread = min(SPREADS, key=lambda x: judged(none, in_use, x, 0).error.abs().groupby(none.source).mean().mean())
    enough = (share for share in SHARES if judged(none, in_use, spread, share).holds.mean() >= COVERAGE)
    return spread, next(enough, SHARES[-1])


def describe(name: str, steps: pd.DataFrame) -> None:
    plans.summary(name, steps.error)
    print(f"  The range holds {steps.holds.sum()} ({steps.holds.mean():.0%}), and is {steps.width.median():.1%} wide")


def main() -> None:
    none, in_use = steps_with(0), steps_with(IN_USE)
    held_out = []
    for source in plans.SOURCES:
        is_out = none.source == source
        spread, share = fit(none[~is_out], in_use[~is_out])
        held_out.append(judged(none[is_out], in_use[is_out], spread, share))
        describe(f"{source}, with the others' spread of {spread:.3f} and share of {share:.1f}", held_out[-1])
    describe("All, each left out", pd.concat(held_out))
    print("Fitted to all: a spread of {:.3f} and a share of {:.1f}".format(*fit(none, in_use)), end="; ")
    print(f"in use are {IN_USE} and {LAG_SPARED}")


if __name__ == "__main__":
    main()
