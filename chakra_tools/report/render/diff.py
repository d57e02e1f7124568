"""Two jobs' differences: as text, as a page, and as a comment for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from chakra_tools.files import PathLike
from chakra_tools.report.diff import Diff, RankChange, TimeChange
from chakra_tools.report.render.section import FOLDED_ROWS, Figure, TableSection, time_of
from chakra_tools.text import Table, percent, rank_list, short

_MEANING = "Times are of one rank's step, on average. An operator has its own host time, and its kernels'."
_PARTS = {"overlapped_comm": "overlapped", "exposed_comm": "transfer"}

_WORTH_A_CAUSE = 0.005  # of the step
_MOST_LINES = 20
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!]|(?<=:)/|(?<=www)\.|^[-+#]")
_REFERENCE = re.compile(r"[@#](?=\w)")  # GitHub would notify a person, or link an issue


def lines_of(diff: Diff) -> Iterator[str]:
    yield f"Step time: {time_of(diff.a.step_us)} in A, {time_of(diff.b.step_us)} in B ({percent(diff.change)})"
    for label, side in (("A", diff.a), ("B", diff.b)):
        origin = f"predicted for {'; '.join(side.changes)}" if side.changes else "as measured"
        noun = "rank" if side.ranks == 1 else "ranks"
        yield f"{label} is {side.prefix}: {side.ranks:,} {noun}, {origin}"
    yield from _main_cause(diff)
    yield from map(_rank_line, diff.ranks_that_changed)
    if bool(diff.a.changes) != bool(diff.b.changes):
        predicted, measured = (diff.a, diff.b) if diff.a.changes else (diff.b, diff.a)
        error = percent(predicted.step_us / measured.step_us - 1 if measured.step_us else None)
        yield f"If the measured job is the one that was predicted, the prediction erred by {error}."
    yield from map(str, diff.notes)
    yield _MEANING


def _main_cause(diff: Diff) -> Iterator[str]:
    """Name the part of the step that moved most in the step's own direction, and its largest item."""
    from chakra_tools.report.render.sections import PARTS

    def largest(changes: list[TimeChange]) -> TimeChange | None:
        return next((change for change in changes if change.change_us * diff.change_us > 0), None)

    if abs(diff.change or 0) < _WORTH_A_CAUSE or not (part := largest(diff.breakdown)):
        return
    items = {"compute": diff.kernels or diff.operators, "exposed_comm": diff.collectives, "waiting": diff.waiting}
    item = largest(items.get(part.name, diff.operators if part.name == "idle_host" else []))
    line = f"The main change is in {PARTS.get(_part_key(part), part.name)} ({_signed(part)} a rank)"
    yield f"{line}, most of all {short(item.name)} ({_signed(item)})." if item else f"{line}."


def _part_key(change: TimeChange) -> str:
    return _PARTS.get(change.name, change.name.removeprefix("idle_"))


def _signed(change: TimeChange) -> str:
    return f"{change.change_us / 1000:+,.3f} ms"


def _rank_line(change: RankChange) -> str:
    who = f"rank {change.ranks[0]}" if len(change.ranks) == 1 else f"ranks {short(rank_list(change.ranks))}"
    line = (
        f"In B, the {change.part} work of {who} takes {change.ratio:.2f} times as long as in A, "
        f"and that of the other ranks {change.others_ratio:.2f} times."
    )
    if change.ratio > change.others_ratio:
        line += " Time that they spend waiting is no fault of the network."
    return line


def _row(change: TimeChange) -> list[str]:
    difference = Figure(_signed(change), change.change_us)
    status = "" if change.status == "stayed" else change.status
    return [change.name, time_of(change.a_us), time_of(change.b_us), difference, status]


def sections_of(diff: Diff) -> list[TableSection]:
    return [section for section, _ in _sections(diff)]


def _sections(diff: Diff) -> Iterator[tuple[TableSection, list[TimeChange]]]:
    for key, subject, title in (
        ("phases", "phase", "Phases"),
        ("breakdown", "part of the step", "Parts of the step"),
        ("operators", "operator", "Operators"),
        ("kernels", "kernel", "Kernels"),
        ("collectives", "transfer in", "Collectives: the transfer"),
        ("waiting", "waiting in", "Collectives: waiting for other ranks"),
    ):
        if changes := getattr(diff, key):
            header = subject, "A", "B", "change", "came or went"
            rows: list[Sequence[str]] = [_row(change) for change in changes]
            yield (
                TableSection(key=key, title=title, lead="", header=header, rows=rows, bar_column=3, is_change=True),
                changes,
            )


def as_text(diff: Diff) -> Iterator[str | Table]:
    yield from lines_of(diff)
    for section, changes in _sections(diff):
        rows = [[short(cell) for cell in row] for row in section.rows[:FOLDED_ROWS]]
        yield ""
        yield Table(section.header, rows)
        if rest := changes[FOLDED_ROWS:]:
            came = sum(change.status == "came" for change in rest)
            went = sum(change.status == "went" for change in rest)
            yield f"and {len(rest):,} more, of which {came:,} came and {went:,} went, in --json"


def bars_of(diff: Diff) -> tuple[list[tuple[str, dict[str, float]]], dict[str, str]]:
    """Return a bar for each job, and the label of each of their parts."""
    from chakra_tools.report.render.sections import PARTS

    changes = {_part_key(change): change for change in diff.breakdown}
    parts = {part: label for part, label in PARTS.items() if part in changes}
    bar_a = {part: changes[part].a_us or 0 for part in parts}
    bar_b = {part: changes[part].b_us or 0 for part in parts}
    return [("A", bar_a), ("B", bar_b)], parts


def write_diff_page(diff: Diff, path: PathLike) -> None:
    from chakra_tools.report.render.html import MOST_ROWS, write_html

    bars, parts = bars_of(diff)
    write_html(
        "diff.html",
        path,
        diff=diff,
        lines=list(lines_of(diff)),
        parts=parts,
        bars=bars,
        sections=[section.cut(MOST_ROWS) for section in sections_of(diff)],
    )


def as_markdown(diff: Diff) -> str:
    headline, *lines = lines_of(diff)
    parts = [f"### {_escaped(headline)}"]
    if diff.regression:
        parts.append(f"**{'Passed' if diff.regression.ok else 'Failed'}.** {_escaped(diff.regression.text)}")
    parts.append("\n".join(f"- {_escaped(short(line, 500))}" for line in lines[:_MOST_LINES]))
    if len(lines) > _MOST_LINES:
        parts.append(f"{len(lines) - _MOST_LINES:,} more lines are in `--json`.")
    for section in sections_of(diff):
        shown = section.cut(FOLDED_ROWS)
        parts.append(f"<details><summary>{section.title}</summary>")
        parts.append("\n".join(_table(shown.header, shown.rows)))
        if shown.left_out:
            parts.append(f"{shown.left_out:,} more are in `--json`.")
        parts.append("</details>")
    return "\n\n".join(parts) + "\n"


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |"
    yield "|---|--:|--:|--:|---|"
    for name, *figures in rows:
        yield f"| {' | '.join([_escaped(short(name, 100)), *figures])} |"


def _escaped(text: str) -> str:
    on_one_line = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    return _REFERENCE.sub(r"\g<0>&#8203;", _MARKUP.sub(r"\\\g<0>", on_one_line))
