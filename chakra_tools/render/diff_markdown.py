"""Two jobs' differences, as a comment for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from chakra_tools.analysis.diff import Diff
from chakra_tools.render.diff import lines_of, sections_of
from chakra_tools.render.section import FOLDED_ROWS
from chakra_tools.text import short

_MOST_LINES = 20
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$!]|(?<=:)/|(?<=www)\.|^[-+#]")
_REFERENCE = re.compile(r"[@#](?=\w)")  # GitHub would notify a person, or link an issue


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
