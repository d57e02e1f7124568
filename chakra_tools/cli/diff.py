"""chakra diff"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from chakra_tools.cli.common import Command, json_option
from chakra_tools.cli.terminal import say_all, say_json
from chakra_tools.text import Table, ms, percent, short

if TYPE_CHECKING:
    from chakra_tools.analysis.diff import Change, Diff

_MOST_ROWS = 10


@click.command("diff", cls=Command)
@click.argument("a")
@click.argument("b")
@json_option
def command(a: str, b: str, as_json: bool) -> None:
    """Compare the steps of two jobs, measured or predicted. A and B are prefixes."""
    from chakra_tools.api import load

    diff = load(a).diff(load(b))
    if as_json:
        say_json(diff)
    else:
        say_all(_lines(diff))


def _lines(diff: Diff) -> Iterator[str | Table]:
    yield f"Step time: {_us(diff.a.step_us)} in A, {_us(diff.b.step_us)} in B ({percent(diff.change)})"
    for label, side in (("A", diff.a), ("B", diff.b)):
        how = f"predicted for {'; '.join(side.changes)}" if side.changes else "as measured"
        yield f"{label} is {side.prefix}: {side.ranks:,} {'rank' if side.ranks == 1 else 'ranks'}, {how}"
    if bool(diff.a.changes) != bool(diff.b.changes):
        predicted, measured = (diff.a, diff.b) if diff.a.changes else (diff.b, diff.a)
        error = percent(predicted.step_us / measured.step_us - 1 if measured.step_us else None)
        yield f"If the measured job is the one that was predicted, the prediction erred by {error}."
    yield from map(str, diff.notes)
    yield "Times are of one rank's typical step, on average. An operator has its own host time, and its kernels'."
    for subject, changes in (
        ("phase", diff.phases),
        ("part of the step", diff.breakdown),
        ("operator", diff.operators),
        ("kernel", diff.kernels),
        ("collective", diff.collectives),
    ):
        if changes:
            yield from ("", Table((subject, "A", "B", "change", ""), list(map(_row, changes[:_MOST_ROWS]))))
        if rest := changes[_MOST_ROWS:]:
            came, went = (sum(change.status == status for change in rest) for status in ("came", "went"))
            yield f"and {len(rest):,} more, of which {came:,} came and {went:,} went, in --json"


def _us(time: float | None) -> str:
    return "-" if time is None else ms(time * 1000)


def _row(change: Change) -> list[str]:
    by, status = f"{change.change_us / 1000:+,.3f} ms", "" if change.status == "stayed" else change.status
    return [short(change.name), _us(change.a_us), _us(change.b_us), by, status]
