"""The graph builder, with a record of which node each host event became."""

from __future__ import annotations

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.builder import GraphBuilder
from chakra_tools.model.node import NodeIds
from chakra_tools.notes import Notes
from chakra_tools.records import NO_OPERATOR, Operator
from chakra_tools.traces.events import HostEvent


class EventGraphBuilder(GraphBuilder):
    def __init__(self, trace: LinkedTrace, notes: Notes) -> None:
        super().__init__(zero=trace.window.start)
        self.notes = notes
        # By event index: the id of its node, or nothing while it has none. NONE takes the last item.
        self.node_of_event: list[NodeIds] = [()] * (len(trace.events) + 1)


def payload_of(event: HostEvent) -> Operator:
    """Return the operator's record in the execution trace, or else what Kineto recorded of it."""
    recorded = event.operator or NO_OPERATOR
    if recorded.id:
        return recorded
    return Operator(
        id=0,
        name="",
        parent=0,
        rf_id=event.rf_id,
        fw_parent=0,
        seq_id=event.sequence,
        inputs=recorded.inputs,
        outputs=recorded.outputs,
        signature=recorded.signature,
    )
