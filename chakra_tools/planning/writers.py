"""Write a stage's program, either operator by operator, or with each run of operators as one kernel."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from chakra_tools.hardware.host_costs import ANNOTATION_NS, LAUNCH_NS, OPERATOR_NS
from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.job.comm import CommOp
from chakra_tools.job.kinds import ANNOTATION, BACKWARD_PREFIX, LAUNCH_CALL, OPERATOR, STEP_PREFIX
from chakra_tools.planning.costs import HOST_SCALES, Cost, CostModel, Piece
from chakra_tools.planning.layout import Layout
from chakra_tools.planning.operators import Collective, Operation
from chakra_tools.planning.sharded_model import PlacedBlock
from chakra_tools.predict.program.program import Op, Program
from chakra_tools.predict.program.timer import TimedKernel
from chakra_tools.predict.program.writer import ProgramWriter, kernel_name
from chakra_tools.records import Group, Memory

COMPUTE_STREAM = 0
_OVERLAP_STREAM = 1
_LONG_OVERLAP_STREAM = 2
FIRST_FREE_STREAM = 3
_NOTHING = Cost()
_MERGED = Workload("matmul", "bfloat16", flops=0, bytes=0, name="operators")


class OperatorWriter:
    """It writes every operator, as a dry run would."""

    def __init__(self, rank: int, layout: Layout, groups: list[Group], costs: CostModel) -> None:
        self.rank = rank
        self._layout = layout
        self._groups = groups
        self._costs = costs
        self._own_groups = {group.description: group for group in groups if rank in group.ranks}
        self._writer = ProgramWriter(rank, costs.timer)
        self._open = [self._writer.call(f"{STEP_PREFIX}1", ANNOTATION, ANNOTATION_NS, None, _named(STEP_PREFIX))]
        self._sites: dict[tuple[str, str], int] = {}
        self._site: int | None = None
        self._awaited: list[Op] = []  # by the compute stream's next work

    def open(self, name: str) -> None:
        role = OPERATOR if name.startswith(BACKWARD_PREFIX) else ANNOTATION
        self._open.append(self._writer.call(name, role, ANNOTATION_NS, self._open[-1], _named(name)))

    def close(self) -> None:
        self._open.pop()

    def forward(self, placed: PlacedBlock) -> None:
        self._site = self._sites.setdefault((placed.module, ""), len(self._sites))
        self.run(placed.block.forward)
        self._site = None

    def backward(self, placed: PlacedBlock) -> None:
        self.open(f"{BACKWARD_PREFIX}{placed.block.kind.title().replace(' ', '')}Backward")
        self._site = self._sites.setdefault((placed.module, ""), len(self._sites))
        self.run(placed.block.recomputed, is_recomputed=True)
        self.run(placed.block.backward)
        self._site = None
        self.close()

    def run(self, operators: Sequence[Operation], is_recomputed: bool = False) -> None:
        """Put them on the compute stream."""
        kernels = 0
        due: defaultdict[int, list[Op]] = defaultdict(list)  # the collectives to wait for after so many kernels
        for operator in operators:
            if isinstance(operator, OpSpec):
                host_ns, kernel = self._costs.timed(operator)
                self._call(operator.name, host_ns, operator)
                self._compute(kernel_name(kernel.workload, is_recomputed), kernel)
                kernels += 1
                self.wait_for(due.pop(kernels, []))
            elif operator.overlaps:
                stream = _OVERLAP_STREAM if operator.span == 1 else _LONG_OVERLAP_STREAM
                due[kernels + operator.span].append(self.start(operator, stream, after=self.computed()))
            else:
                self.blocking(operator)

    def blocking(self, collective: Collective) -> None:
        self.start(collective, COMPUTE_STREAM, after=self.computed())
        self._awaited = []

    def computed(self) -> list[Op]:
        """Return the work whose end means that the compute stream has got to here."""
        tail = self._writer.tails.get(COMPUTE_STREAM)
        return [tail, *self._awaited] if tail else [*self._awaited]

    def wait_for(self, work: Sequence[Op]) -> None:
        self._awaited += work

    def start(self, collective: Collective, stream: int, after: Sequence[Op], peer: int = -1) -> Op:
        group = self._own_groups[collective.purpose]
        local_peer = group.ranks.index(peer) if peer >= 0 else -1
        name = f"c10d::{collective.kind}"
        self._call(name, self._costs.collective_host_ns(collective), _named(name))
        record = CommOp(collective.kind, collective.tensor.bytes, group.name, peer=peer, local_peer=local_peer)
        return self._writer.comm_op(record, stream, after)

    def finish(self, memory: Memory) -> Program:
        """End the step, and return its program. The host reads the loss there, and so waits for all streams."""
        awaited = [*self.computed(), *self._writer.tails.values()]
        self._writer.call("aten::item", OPERATOR, ANNOTATION_NS, self._open[0], _named("aten::item"))
        self._writer.synchronize(awaited)
        return self._writer.finish(self._groups, self._sites, memory, notes=[])

    def _call(self, name: str, host_ns: int, spec: OpSpec | None) -> Op:
        """Add an operator that launches work."""
        operator = self._writer.call(name, OPERATOR, host_ns, self._open[-1], spec, self._site)
        self._writer.launch(LAUNCH_NS)
        return operator

    def _compute(self, name: str, kernel: TimedKernel) -> None:
        self._writer.kernel(name, kernel, COMPUTE_STREAM, self._awaited)
        self._awaited = []


@cache
def _named(name: str) -> OpSpec:
    return op_spec(name, [], [])


class MergingWriter(OperatorWriter):
    """It writes all that the compute stream does between two dependencies as one kernel, which is quick to replay."""

    def __init__(self, rank: int, layout: Layout, groups: list[Group], costs: CostModel) -> None:
        super().__init__(rank, layout, groups, costs)
        self._added: Counter[Cost] = Counter()
        self._pending = _NOTHING
        self._host_ns_owed = 0  # by the run before, whose last kernels the host has yet to launch
        self._shifts_owed = 0.0, 0.0
        self._apart = costs.sharing_a_link(layout)  # only the replay can tell how much those are slowed

    def open(self, name: str) -> None:
        """Do nothing, since annotations would only make the graph larger."""

    def close(self) -> None:
        """Do nothing, since none was opened."""

    def forward(self, placed: PlacedBlock) -> None:
        pieces, _ = self._costs.pieces_of(placed.block, self._layout, self._apart)
        self._add(pieces, self._costs.of_block(placed.block, self._layout).forward)

    def backward(self, placed: PlacedBlock) -> None:
        _, pieces = self._costs.pieces_of(placed.block, self._layout, self._apart)
        self._add(pieces, self._costs.of_block(placed.block, self._layout).backward)

    def run(self, operators: Sequence[Operation], is_recomputed: bool = False) -> None:
        if operators:
            cost = self._costs.of_run(tuple(operators), self._layout)
            self._add([cost], cost)

    def _add(self, pieces: list[Piece], whole: Cost) -> None:
        self._added[whole] += 1
        for piece in pieces:
            if isinstance(piece, Cost):
                self._pending = piece if self._pending is _NOTHING else self._pending.plus(piece)
            else:
                self.blocking(piece)

    def total(self) -> Cost:
        """Return the sum of all that the compute stream has been given."""
        sums = np.array(list(self._added.values())) @ np.array([cost[:-1] for cost in self._added])
        return Cost(*sums.tolist())

    def computed(self) -> list[Op]:
        self._flush()
        return super().computed()

    def wait_for(self, work: Sequence[Op]) -> None:
        if work:
            self._flush()
            super().wait_for(work)

    def _call(self, name: str, host_ns: int, spec: OpSpec | None) -> Op:
        """Add only a launch, which begins with the host's time for the rest of the run before it."""
        operator = self._writer.call(name, LAUNCH_CALL, self._host_ns_owed + host_ns + LAUNCH_NS, self._open[-1], None)
        operator.may_shrink, operator.may_grow = self._shifts_owed
        self._host_ns_owed = 0
        self._shifts_owed = 0.0, 0.0
        return operator

    def _flush(self) -> None:
        cost = self._pending
        if cost is _NOTHING:
            return
        self._pending = _NOTHING
        on_stream = cost.on_stream
        # Launched that late, it ends when the last of its kernels would, however long those wait for the host.
        own_ns = OPERATOR_NS + LAUNCH_NS
        launched_ns = max(own_ns, round(cost.lags[0]))
        operator = self._call(_MERGED.name, launched_ns - LAUNCH_NS, None)
        time_ns = round(on_stream / self._costs.slowest_gpu)  # the replay applies that factor itself
        self._compute(
            _MERGED.name, TimedKernel(_MERGED, time_ns, "modelled", cost.error / on_stream, cost.masked / on_stream)
        )

        # With a quicker or a slower host that moment is another, so time moves between this operator and the next.
        _, quick, slow = HOST_SCALES
        earlier = quick * launched_ns - max(quick * own_ns, cost.lags[1])
        later = max(slow * own_ns, cost.lags[2]) - slow * launched_ns
        operator.may_shrink += earlier
        operator.may_grow += later
        self._shifts_owed = -earlier, -later
        self._host_ns_owed = max(0, round(cost.host) - launched_ns)
