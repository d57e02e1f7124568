"""The step across ranks of a conversion: make the workers' graphs agree, and write them as one job."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from pathlib import Path

import msgspec

from chakra_tools.astra.agreement import agree
from chakra_tools.astra.all_to_all import Expansions, lower_to_transfers
from chakra_tools.astra.lowering import note_stand_ins
from chakra_tools.astra.ordering import Spans, order_by_times
from chakra_tools.astra.starter_files import add_starter_files
from chakra_tools.files import Batch, PathLike, atomic_batch
from chakra_tools.formats.column_file import ColumnReader, ColumnWriter, open_columns
from chakra_tools.formats.job_files import add_groups_file, file_state, graph_path
from chakra_tools.hardware.cluster import Cluster
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.comm import CommOp, Groups
from chakra_tools.model.kinds import MARK
from chakra_tools.model.node import comm_ops_of, update_comm_nodes
from chakra_tools.model.rank_columns import Columns, columns_of_any, encode_head
from chakra_tools.notes import Note, Notes
from chakra_tools.pipeline.cache import CachedRank
from chakra_tools.pipeline.splice import splice
from chakra_tools.pipeline.worker import Task
from chakra_tools.ranks.same_run import CLOCKS_IGNORED, refuse_mixed_ranks
from chakra_tools.ranks.view import RankView, world_size
from chakra_tools.ranks.waiting import find_waiting


class AgreedJob:
    """It works on copies: a summary stays as its rank alone saw things, for the next run."""

    def __init__(
        self,
        done: dict[int, CachedRank],
        failed: Collection[int],
        given: Groups,
        lower_all_to_all: bool,
        ignore_clocks: bool,
        cluster: Cluster,
        where: str,
        notes: Notes,
    ) -> None:
        self.done = done
        self.infos = {rank: one.summary.info.copy() for rank, one in done.items()}
        self.nodes = {rank: [entry.copy_of_node() for entry in one.summary.entries] for rank, one in done.items()}
        view = {rank: RankView(self.infos[rank], comm_ops_of(nodes)) for rank, nodes in self.nodes.items()}
        if ignore_clocks:
            text = "the ranks were taken for one run whatever their clocks say (--ignore-clocks)"
            for info in self.infos.values():
                info.account.notes = [*info.account.notes, Note("warning", text, key=CLOCKS_IGNORED)]
        refuse_mixed_ranks(view, where)
        self.world = max([world_size(view), *(rank + 1 for rank in failed)])
        for info in self.infos.values():
            info.world_size, info.machine = self.world, Machine(planned=cluster)

        agreement = agree(view, given, notes)
        self.groups, self.meetings = agreement.groups, find_waiting(view, agreement.all_matches, Notes())
        self.inserted: Expansions = {rank: {} for rank in done}
        if lower_all_to_all:
            last_ids = {rank: one.summary.nodes for rank, one in done.items()}
            self.inserted = lower_to_transfers(self.nodes, agreement, last_ids)
            text = "all-to-all calls, lowered to sends and receives"
            notes.count("replaced", "all_to_all_lowered", text, sum(map(len, self.inserted.values())))
        order_by_times(view, agreement.matches, {rank: self._replayed_spans(rank) for rank in done}, notes)
        for rank, nodes in self.nodes.items():
            update_comm_nodes(nodes)
            comm_ops, account = comm_ops_of(nodes), self.infos[rank].account
            account.notes = note_stand_ins(
                (note for note in account.notes if note.key != "groups_file_needed"), comm_ops
            )
            added = sum(len(comm.simulated.follows) for comm in comm_ops) if len(done) == self.world else 0
            notes.count("inferred", "order_edges", "order edges, which chain the collectives for ASTRA-sim only", added)

    def contradiction(self) -> int:
        """An upper bound on how far a replay of the whole job can stray from the ranks' own."""
        moved = 0
        for one in self.done.values():
            nodes = ((entry.node, entry.replayed[1]) for entry in one.summary.entries if entry.node.inclusive)
            own = (
                abs(end - node.end) + max(0, node.inclusive - node.duration) * (node.role != MARK)
                for node, end in nodes
            )
            moved += max(own, default=0)
        return moved + self.meetings.contradiction()

    def _replayed_spans(self, rank: int) -> Spans:
        spans = {}
        for entry in self.done[rank].summary.entries:
            nodes = self.inserted[rank].get(entry.node.id) or [entry.node]
            spans.update({node.id: entry.replayed for node in nodes})
        return spans

    def write(self, prefix: PathLike, fresh: dict[int, Task], notes: Notes) -> str:
        """Returns the command that runs it in ASTRA-sim."""
        to_read_back = []
        with ColumnWriter(prefix) as cache:
            with open_columns(prefix) as earlier, atomic_batch() as batch:
                for rank in self.done:
                    if columns := self._columns(rank, fresh.get(rank), earlier):
                        cache.add(rank, columns)
                    else:
                        to_read_back.append(rank)
                    self._add_graph(batch, rank, graph_path(prefix, rank), fresh.get(rank))
                add_groups_file(batch, prefix, self.groups)
                view = {rank: RankView(self.infos[rank], self._calls(rank)) for rank in self.done}
                command = add_starter_files(batch, prefix, view, self.groups, notes)
            for rank in to_read_back:
                from chakra_tools.formats.reader import read_graph

                cache.add(rank, columns_of_any(rank, read_graph(graph_path(prefix, rank))))
            for rank, one in self.done.items():
                one.output = file_state(graph_path(prefix, rank))
            cache.finish(lambda rank: self.done[rank].output)
        return command

    def _calls(self, rank: int) -> list[CommOp]:
        nodes = (one for node in self.nodes[rank] for one in (node, *self.inserted[rank].get(node.id, ())))
        return list({id(node.comm): node.comm for node in nodes if node.comm}.values())

    def _columns(self, rank: int, task: Task | None, earlier: ColumnReader) -> Columns | None:
        """Those of its worker, or of the run before. None if lowering, now or then, gave it other nodes."""
        one = self.done[rank]
        if task is not None:
            columns: Columns | None = msgspec.msgpack.decode(Path(task.columns).read_bytes())
        else:
            columns = None if one.lowered else earlier.get(rank, one.output)
        one.lowered = bool(self.inserted[rank])
        if columns is None or one.lowered:
            return None
        return columns | {"head": encode_head(self.infos[rank], comm_ops_of(self.nodes[rank]))}

    def _add_graph(self, batch: Batch, rank: int, path: Path, task: Task | None) -> None:
        one, info, nodes, inserted = self.done[rank], self.infos[rank], self.nodes[rank], self.inserted[rank]
        agreement = zlib.crc32(msgspec.msgpack.encode((encode_head(info, []), nodes, inserted)))
        if task is not None or agreement != one.agreement:
            with batch.open(path) as target, open(task.output if task else path, "rb") as stream:
                splice(stream, target, one.summary, info, nodes, inserted)
            one.agreement = agreement
        if task is not None:
            Path(task.output).unlink()  # so that the disk never holds the job twice
