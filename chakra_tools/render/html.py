"""Pages: each one file that loads nothing. Jinja2 escapes every name on its way in."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import jinja2

from chakra_tools.files import PathLike, write_text
from chakra_tools.render.section import FOLDED_ROWS, Figure, Section
from chakra_tools.text import short

MOST_ROWS = 200


class Column(NamedTuple):
    name: str
    is_numeric: bool
    unit: str  # where all of its cells share one, it stands in the header
    largest: float


def columns_of(section: Section) -> list[Column]:
    columns = []
    for name, *cells in zip(section.header, *section.rows, strict=True):
        figures = [cell for cell in cells if isinstance(cell, Figure)]
        known = [figure for figure in figures if figure.value is not None]
        unit = "ms" if known and all(figure.endswith(" ms") for figure in known) else ""
        largest = max((abs(figure.value or 0) for figure in known), default=0)
        columns.append(Column(name=name, is_numeric=bool(figures), unit=unit, largest=largest or 1))
    return columns


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("chakra_tools.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": short, "columns": columns_of}
    environment.globals["folded_rows"] = FOLDED_ROWS
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def write_html(template: str, path: PathLike, **values: Any) -> None:
    write_text(path, rendered(template, **values))
