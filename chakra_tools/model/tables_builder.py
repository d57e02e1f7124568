"""Join the columns of many ranks into a job's tables."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from chakra_tools.model.comm import Groups
from chakra_tools.model.info import Kernel, OperatorCall
from chakra_tools.model.job import Graphs, Source
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.rank_columns import COLUMNS, Columns, Head, decode_head
from chakra_tools.model.tables import Array, CommOps, Costs, Edges, Lanes, Nodes

Item = TypeVar("Item", bound=Hashable)
_NAME_A_ROW = ("edge_target", "edge_source", "call_node", "cost_node")
_MAY_NAME_A_ROW = ("parent", "call_issuer", "call_waiter", "call_carrier")


class _SharedList(Generic[Item]):
    """One list for the job, of what each rank lists for itself."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self.places: dict[Item, int] = {}
        self._known: dict[bytes, Array] = {}

    def renumber(self, listed: bytes, column: bytes) -> Array:
        if listed not in self._known:
            places = [self.places.setdefault(item, len(self.places)) for item in self._decode(listed)]
            self._known[listed] = np.array([*places, NO_ROW], dtype=np.int32)  # so that NO_ROW stays itself
        return self._known[listed].take(np.frombuffer(column, np.int32))


class TablesBuilder:
    def __init__(self) -> None:
        self._data = {key: bytearray() for key in COLUMNS if key != "id"}
        self._names = _SharedList[str](list[str])
        self._operators = _SharedList[OperatorCall](list[OperatorCall])
        self._kernels = _SharedList[Kernel](list[Kernel])
        self._lanes: list[tuple[int, ...]] = []
        self._distinct_ids: dict[bytes, Array] = {}
        self._ids: list[Array] = []
        self._first = [0]
        self._heads: dict[int, Head] = {}
        self._sources: list[Source] = []

    def add(self, rank: int, columns: Columns, source: Source) -> None:
        first = self._first[-1]
        moved = {
            "name": self._names.renumber(columns["names"], columns["name"]),
            "operator": self._operators.renumber(columns["operators"], columns["operator"]),
            "cost_kernel": self._kernels.renumber(columns["kernels"], columns["cost_kernel"]),
            "lane": np.frombuffer(columns["lane"], np.int32) + len(self._lanes),
        }
        for key in (*_NAME_A_ROW, *_MAY_NAME_A_ROW):
            rows = np.frombuffer(columns[key], np.int32)
            moved[key] = rows + first
            if key in _MAY_NAME_A_ROW:
                moved[key][rows == NO_ROW] = NO_ROW
        for key, data in self._data.items():
            data += moved[key].data if key in moved else columns[key]
        self._lanes += [(len(self._heads), *lane) for lane in msgspec.msgpack.decode(columns["lanes"])]
        self._ids.append(self._distinct_ids.setdefault(columns["id"], np.frombuffer(columns["id"], np.uint64)))
        self._first.append(first + len(self._ids[-1]))
        self._heads[rank] = decode_head(columns["head"])
        self._sources.append(source)

    def build(self, groups: Groups) -> Graphs:
        column = {key: np.frombuffer(self._data.pop(key), COLUMNS[key]) for key in list(self._data)}
        counts = {"name": len(self._names.places), "operator": len(self._operators.places), "lane": len(self._lanes)}
        for key, count in counts.items():  # with room for a few more
            column[key] = column[key].astype(np.min_scalar_type(-count - 1000))
        heads = self._heads.values()
        records = tuple(comm for head in heads for comm in head.comm_ops)
        column["type"][column["call_node"]] = [_valid_type(comm.simulated.type) for comm in records]
        nodes = Nodes(
            first=np.array(self._first, dtype=np.int32),
            ids=tuple(self._ids),
            names=tuple(self._names.places),
            lanes=self._lane_table(),
            **{key: data for key, data in column.items() if "_" not in key},
        )
        return Graphs(
            ranks=tuple(self._heads),
            infos=tuple(head.info for head in heads),
            sources=tuple(self._sources),
            groups=groups,
            defects=tuple(defect for head in heads for defect in head.defects),
            nodes=nodes,
            edges=Edges(**_of_table(column, "edge_")),
            comm_ops=CommOps(records, **_of_table(column, "call_")),
            costs=Costs(tuple(self._kernels.places), **_of_table(column, "cost_")),
            operators=tuple(self._operators.places),
        )

    def _lane_table(self) -> Lanes:
        rank_index, on_host, device, number = np.array(self._lanes, dtype=np.int64).reshape(-1, 4).T
        return Lanes(rank_index.astype(np.int32), on_host.astype(bool), device.copy(), number.copy())


def _valid_type(node_type: int) -> int:
    return node_type if 0 <= node_type < 256 else 0


def _of_table(columns: dict[str, Array], prefix: str) -> dict[str, Array]:
    return {key.removeprefix(prefix): data for key, data in columns.items() if key.startswith(prefix)}
