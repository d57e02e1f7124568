"""What all results of the Python API share: they show themselves briefly, in a terminal and in a notebook."""

from __future__ import annotations


class Result:
    def __repr__(self) -> str:
        from chakra_tools.render.notebook import brief

        return f"<{type(self).__name__}: {brief(self)}>"

    def _repr_html_(self) -> str:
        from chakra_tools.render.notebook import as_html

        return as_html(self)
