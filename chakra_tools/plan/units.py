"""The parts of a model that a plan can place: their device time, backward included, and their memory.

Tensors are told by their storage, which only a rank's own file holds.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from chakra_tools.formats.reader import stored_attributes, stored_lists
from chakra_tools.kernels.tensors import Argument, Tensor, arguments
from chakra_tools.model.kinds import ANNOTATION, CPU_DEVICE, OPERATOR
from chakra_tools.model.node import Graph, Node, Stored
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.plan.saved_activations import Made, Storages, most_kept
from chakra_tools.records import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, WEIGHTS

_WEIGHT_ARGUMENT = re.compile(r"(\w+_)?(weights?|bias)")
_NOT_A_PARAMETER = re.compile(r"(per_sample|indice|pos)_weights?|attn_bias|\w*grad\w*")
_WEIGHT_PLACES = (  # where a trace has no schemas
    (re.compile(r"aten::(linear|_?convolution|conv(_transpose)?\dd|(native_)?batch_norm)"), (1, 2)),
    (re.compile(r"aten::_?embedding(_bag)?"), (0,)),
    (re.compile(r"aten::(native_)?(layer|group|rms)_norm"), (2, 3)),
)
_UPDATES_ITSELF = re.compile(r"embedding_codegen_lookup")  # FBGEMM's tables have no gradients
_OPERAND_PLACES = {"aten::addmm": (0, 2), "aten::mm": (1,), "aten::matmul": (1,), "aten::bmm": (1,)}


@dataclass
class Unit:
    name: str
    time_us: float
    bytes: int  # of its weights
    other_bytes: dict[str, int] = field(default_factory=dict)  # its gradients, optimizer state and activations
    memory_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.memory_bytes = self.bytes + sum(self.other_bytes.values())


@dataclass
class _Found:
    node: Node
    time: int = 0
    weights: dict[object, int] = field(default_factory=dict)
    dense: set[object] = field(default_factory=set)  # the weights whose gradients are as large
    has_backward: bool = False
    made: list[Made] = field(default_factory=list)


class _Tensors:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    @staticmethod
    def of(node: Node, outputs: bool = False) -> list[Argument]:
        stored = node.payload
        return (
            arguments(*stored_lists(stored.outputs if outputs else stored.inputs)) if isinstance(stored, Stored) else []
        )

    @cached_property
    def made_in_the_window(self) -> set[int]:
        """Storages that some operator created. A weight is older than the window."""
        made = set()
        for node in self.nodes:
            if node.role == OPERATOR and (written := {t.storage for arg in self.of(node, True) for t in arg.tensors}):
                made |= written - {t.storage for arg in self.of(node) for t in arg.tensors}
        return made

    def weights(self, node: Node) -> list[Tensor]:
        schema = str(stored_attributes(node).get("op_schema", ""))
        if node.name in _OPERAND_PLACES:
            operands = self._at(node, _OPERAND_PLACES[node.name])
            return [
                t for t in operands if (t.storage not in self.made_in_the_window if t.storage else len(t.shape) <= 2)
            ]
        if "loss" in node.name:
            return []
        names = re.findall(
            r"(\w+)(?:=[^,]*)?(?:, |$)", re.sub(r"\[[^]]*\]|\*, ", "", schema.partition("(")[2].rpartition(") ->")[0])
        )
        places = [
            at
            for at, name in enumerate(names)
            if _WEIGHT_ARGUMENT.fullmatch(name) and not _NOT_A_PARAMETER.fullmatch(name)
        ]
        return self._at(
            node, tuple(places) or next((at for name, at in _WEIGHT_PLACES if name.fullmatch(node.name)), ())
        )

    def _at(self, node: Node, places: tuple[int, ...]) -> list[Tensor]:
        args = self.of(node) if places else []
        return [tensor for place in places if place < len(args) for tensor in args[place].tensors]


class _Finder:
    """Walks a rank's operators in order."""

    def __init__(self, graph: Graph, wanted: re.Pattern[str]) -> None:
        self.tensors, self.wanted = _Tensors(graph.nodes), wanted
        self.found: list[_Found] = []
        self.unit_of: dict[int, _Found | None] = {}
        self.by_sequence: dict[int, _Found | None] = {}
        self.wrapper_of: dict[int, int] = {}  # the backward function's node around each node
        self.weighed: set[int] = set()
        self.storages = Storages()

    def add(self, node: Node) -> None:
        parent, sequence = next(iter(node.parents), 0), stored_attributes(node).get("seq_id", -1)
        sides = [[t for arg in _Tensors.of(node, outputs) for t in arg.tensors] for outputs in (False, True)]
        if parent in self.wrapper_of or node.name.startswith(BACKWARD_PREFIX):
            wrapper = self.wrapper_of[node.id] = self.wrapper_of.get(parent, node.id)
            if sequence >= 0 and wrapper in (node.id, parent):
                self.unit_of.setdefault(wrapper, self.by_sequence.get(sequence))
            if trained := self.unit_of.get(wrapper):
                trained.has_backward = True
            self.storages.backward(*sides)
            return
        unit = self.unit_of.get(parent)
        if unit is None and self.wanted.search(node.name):
            self.found.append(unit := _Found(node))
        self.unit_of[node.id], made = unit, self.storages.forward(*sides)
        if unit is not None:
            unit.made += made
        if sequence >= 0:
            self.by_sequence[sequence] = unit  # the last operator to show a number is the one that used it
        if parent in self.weighed:
            self.weighed.add(node.id)
        elif unit is not None and node.role == OPERATOR:
            self._weigh(node, unit)

    def _weigh(self, node: Node, unit: _Found) -> None:
        for place, tensor in enumerate(self.tensors.weights(node)):
            key = (tensor.storage, tensor.offset) if tensor.storage else (node.id, place, None)
            unit.weights[key] = tensor.bytes
            if not _UPDATES_ITSELF.search(node.name):
                unit.dense.add(key)
            self.weighed.add(node.id)

    def charge(self, operator: int, time: int) -> None:
        if unit := self.unit_of.get(self.wrapper_of.get(operator, operator)):
            unit.time += time


def find_units(graph: Graph, wanted: re.Pattern[str]) -> list[Unit]:
    """Outermost matches outside backward. Calls that read the same weights, as in microbatches, are one unit."""
    finder = _Finder(graph, wanted)
    for node in graph.nodes:
        if node.role in (OPERATOR, ANNOTATION):
            finder.add(node)
    work = [n for n in graph.nodes if not (n.on_host or n.is_filler or n.comm or n.device == CPU_DEVICE)]
    for node in work:
        finder.charge(next(iter(node.parents), 0), node.inclusive)
    for node in () if work else graph.nodes:  # a CPU job computes on the host
        if node.role == OPERATOR:
            finder.charge(node.id, node.exclusive)
    parts = graph.info.memory.parts if graph.info.memory else {}
    return _merged(finder.found, parts.get(OPTIMIZER_STATE, 0) / parts[WEIGHTS] if WEIGHTS in parts else 0)


def _merged(found: list[_Found], state_per_weight: float) -> list[Unit]:
    calls: dict[object, list[_Found]] = defaultdict(list)
    for one in found:
        size = sum(one.weights.values())
        identified = bool(one.weights) and all(isinstance(key, tuple) and len(key) == 2 for key in one.weights)
        same = frozenset(one.weights) if identified else size if one.node.role == ANNOTATION else ("call", one.node.id)
        calls[one.node.name, same].append(one)
    units = [_unit(own, state_per_weight) for own in calls.values()]
    counts, seen = Counter(unit.name for unit in units), Counter[str]()
    for unit in units:
        seen[unit.name] += 1
        if counts[unit.name] > 1:
            unit.name += f" #{seen[unit.name]}"
    return units


def _unit(calls: list[_Found], state_per_weight: float) -> Unit:
    first = calls[0]
    trained = sum(first.weights[key] for key in first.dense) * any(call.has_backward for call in calls)
    kept = most_kept(made for call in calls for made in call.made)
    more = {GRADIENTS: trained, OPTIMIZER_STATE: round(trained * state_per_weight), ACTIVATIONS: kept}
    time_us = sum(call.time / 1000 for call in calls)
    return Unit(first.node.name, time_us, sum(first.weights.values()), {part: n for part, n in more.items() if n})
