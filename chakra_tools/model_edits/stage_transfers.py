"""The sends and receives around each pass of a pipeline's stage, for a schedule that is laid out again."""

from __future__ import annotations

from collections import defaultdict
from statistics import median

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.model.pipeline_schedule import Pass, passes_of
from chakra_tools.model_edits.exchanges import exchange_like, wait_for
from chakra_tools.model_edits.passes import Schedule, Stages
from chakra_tools.model_edits.step import Call, Event, Exchange, RankStep, events_of, last_kernel, main_stream

_GRADIENT_CHANNEL = 1  # two ranks of an interleaved pipeline send each other activations and gradients in any order

_Direction = tuple[str, bool]  # "send" or "recv", and whether it is of backward


class StageTransfers:
    """A pass waits for what it receives. It sends on a stream of its own, as in a plan, so no order can deadlock."""

    def __init__(self, step: RankStep, stages: Stages, schedule: Schedule, traced: list[Event], host_ns: float) -> None:
        self._last_chunk = schedule.pp * schedule.virtual_stages - 1
        self._is_interleaved = schedule.virtual_stages > 1
        self._host_ns = host_ns
        self._stream = main_stream(step.calls)
        self._thread = next(event for event in events_of(step.calls) if event.on_host and event.lane == step.main_lane)
        self._first_free_lane = 1 + max(event.lane for event in events_of(step.calls))

        times = defaultdict(list)
        for exchange in map(_exchange_of, traced):
            times[_message_of(exchange)].append(exchange.transfer)
        self._usual_ns = {message: median(measured) for message, measured in times.items()}

        stage = stages.of_rank[step.rank]
        has_backward = any(call.phase == "backward" for call in step.calls)
        passes = [one for one in passes_of(schedule, stage) if has_backward or not one.is_backward]
        self._messages: dict[_Direction, list[Event]] = {}  # those of one pass
        for kind in ("send", "recv"):
            of_kind = [event for event in traced if _exchange_of(event).comm.kind == kind]
            for is_backward in (False, True):
                events = of_kind
                takers = [one for one in passes if self._has(kind, one)]
                if not self._is_interleaved:
                    peer_stage = stage + 1 if (kind == "send") != is_backward else stage - 1
                    peers = [stages.of_rank.get(_exchange_of(event).comm.peer, peer_stage) for event in of_kind]
                    events = [event for event, other in zip(of_kind, peers, strict=True) if other == peer_stage]
                    takers = [one for one in takers if one.is_backward == is_backward]
                count, rest = divmod(len(events), len(takers)) if takers else (0, len(events))
                if rest:
                    raise ChakraError(
                        f"Rank {step.rank} has {len(events)} {kind} calls for {len(takers)} passes, so not all of them "
                        "carry activations or gradients.",
                        "Use `chakra dry-run` on the changed script.",
                    )
                self._messages[kind, is_backward] = events[len(events) - count :] if is_backward else events[:count]

    def _has(self, kind: str, one: Pass) -> bool:
        towards_the_end = (kind == "send") != one.is_backward
        return one.chunk != (self._last_chunk if towards_the_end else 0)

    def around(self, one: Pass, calls: list[Call], earlier: list[Call]) -> list[Call]:
        """Return the pass's calls, with its receives in front and its sends behind."""
        receives = self._calls("recv", one, last_kernel(earlier, self._stream))
        waits = [wait for call in receives for wait in wait_for(call.events[-1], calls, self._stream)]
        sends = self._calls("send", one, last_kernel(calls, self._stream))
        return [*receives, *waits, *calls, *sends]

    def _calls(self, kind: str, one: Pass, after: Event | None) -> list[Call]:
        if not self._has(kind, one):
            return []
        calls = []
        for traced in self._messages[kind, one.is_backward]:
            call = exchange_like(traced, self._host_ns, self._thread, parent=None, after=after)
            event = call.events[-1]
            event.lane = self._first_free_lane + list(self._messages).index((kind, one.is_backward))
            exchange = _exchange_of(event)
            exchange.transfer = self._usual_ns[_message_of(exchange)]
            exchange.is_buffered = False
            if self._is_interleaved and one.is_backward:
                exchange.comm = msgspec.structs.replace(exchange.comm, channel=_GRADIENT_CHANNEL)
            calls.append(call)
        return calls


def _exchange_of(event: Event) -> Exchange:
    assert event.exchange
    return event.exchange


def _message_of(exchange: Exchange) -> tuple[str, int, int]:
    return exchange.comm.kind, exchange.comm.peer, exchange.comm.bytes
