"""What to call a node in a summary. Answers are places in `Nodes.names`."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.phases import STEP_RECORD
from chakra_tools.model.structure import outermost
from chakra_tools.model.tables import Array, Nodes, is_any_of


def operators_of(nodes: Nodes, rows: Array) -> Array:
    """Device work and runtime calls go by their operator."""
    parents = nodes.parent[rows]
    is_own = is_any_of(nodes.role[rows], Role.OPERATOR, Role.ANNOTATION, Role.UNKNOWN) | (parents == NO_ROW)
    is_own |= nodes.names_where(STEP_RECORD.search)[nodes.name[parents]]
    return np.where(is_own, nodes.name[rows], nodes.name[parents])


def outermost_operators(nodes: Nodes, rows: Array) -> Array:
    """Such as aten::item, for the copy deep inside it."""
    is_aten = nodes.names_where(lambda name: name.startswith("aten::"))
    found = outermost(nodes, rows, lambda around: is_aten[nodes.name[around]])
    return np.where(found == NO_ROW, operators_of(nodes, rows), nodes.name[found])
