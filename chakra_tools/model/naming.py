"""What to call a node in a summary. The functions return indexes into `Nodes.names`."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.phases import STEP_RECORD
from chakra_tools.model.structure import outermost
from chakra_tools.model.tables import Array, Nodes, is_any_of


def operators_of(nodes: Nodes, rows: Array) -> Array:
    """Name kernels and runtime calls after the operator that issued them."""
    parents = nodes.parent[rows]
    keeps_its_name = is_any_of(nodes.role[rows], Role.OPERATOR, Role.ANNOTATION, Role.UNKNOWN) | (parents == NO_ROW)
    keeps_its_name |= nodes.names_where(STEP_RECORD.search)[nodes.name[parents]]
    return np.where(keeps_its_name, nodes.name[rows], nodes.name[parents])


def outermost_operators(nodes: Nodes, rows: Array) -> Array:
    """Name each node after its outermost aten operator, such as aten::item for the copy deep inside it."""
    is_aten = nodes.names_where(lambda name: name.startswith("aten::"))
    outer = outermost(nodes, rows, lambda around: is_aten[nodes.name[around]])
    return np.where(outer == NO_ROW, operators_of(nodes, rows), nodes.name[outer])
