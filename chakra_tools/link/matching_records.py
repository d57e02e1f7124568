"""Match each operator of the execution trace with its Kineto record, or show that the files are unrelated."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import NoReturn

from chakra_tools.errors import ChakraError
from chakra_tools.link.align import Pair, align
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.notes import Notes
from chakra_tools.records import Operator, parse_list
from chakra_tools.text import rank_list
from chakra_tools.traces.events import NONE, SPAN, HostEvent
from chakra_tools.traces.host import HostTrace, integer
from chakra_tools.traces.kineto import KinetoTrace

MatchedRecords = list[tuple[Operator, HostEvent]]
BOOKKEEPING = "[pytorch|profiler|"  # the process and thread nodes
_LEAST_AGREEMENT = 0.5
_CLOSE_AGREEMENT = 0.9
_LEAST_OVERLAP = 8  # operators; neighbouring steps share a sequence number at their border
_SHAPE_SAMPLE = 50


def match_records(host: HostTrace, kineto: KinetoTrace, notes: Notes) -> tuple[MatchedRecords, str]:
    """Return the matches, and the method that found them. `kineto.operators` must be in order of start."""
    refuse_other_process(host, kineto)
    operators = [op for op in host.operators if not op.name.startswith(BOOKKEEPING)]
    if not operators:
        raise ChakraError(
            f"{host.path} holds no operators; most likely the observer never left the warm-up.",
            "Start it before the steps to record, or leave the execution trace out.",
        )
    if any(event.rf_id for event in kineto.operators) and any(op.rf_id for op in operators):
        method = "record-function id"
        matches, expected = _by_id(operators, kineto.operators)
    else:
        method = "alignment"
        matches, expected = _by_sequence_or_name(operators, kineto.operators, notes)
    if not matches or len(matches) < _LEAST_AGREEMENT * expected:
        _refuse(
            host,
            kineto,
            f"by {method}, only {len(matches):,} of their {len(operators):,} and {len(kineto.operators):,} operators "
            f"agree (sequence numbers {_extent(op.seq_id for op in operators)} "
            f"against {_extent(event.sequence for event in kineto.operators)})",
        )
    compared, different = _compare_shapes(matches)
    if different > max(2, compared * _LEAST_AGREEMENT):
        _refuse(host, kineto, f"{different} of {compared} sampled operators have other input shapes")
    return matches, method


def refuse_other_process(host: HostTrace, kineto: KinetoTrace) -> None:
    pid = integer(host.header.get("pid"), NONE)
    known = {integer(pid, NONE) for pid in kineto.pids} - {NONE}
    if pid != NONE and known and pid not in known:
        _refuse(host, kineto, f"the first is of process {pid}, the second of process {rank_list(known)}")


def _refuse(host: HostTrace, kineto: KinetoTrace, evidence: str) -> NoReturn:
    raise ChakraError(
        f"{host.path} and {kineto.path} are from unrelated runs, or share no step: {evidence}.",
        "Give the two files of one rank of one run, or leave the execution trace out.",
    )


def _extent(numbers: Iterable[int]) -> str:
    known = [number for number in numbers if number >= 0]
    return f"{min(known)} to {max(known)}" if known else "none"


def _same_name(host_name: str, kineto_name: str) -> bool:
    """Kineto rewrites backslashes, newlines and names that are not ASCII."""
    letters = re.compile(r"[^A-Za-z0-9]")
    return kineto_name == "unknown" or letters.sub("", host_name) == letters.sub("", kineto_name)


def _by_id(operators: list[Operator], events: list[HostEvent]) -> tuple[MatchedRecords, int]:
    by_id = {op.rf_id: op for op in operators if op.rf_id}
    shared = [(op, event) for event in events if (op := by_id.pop(event.rf_id, None))]
    return [(op, e) for op, e in shared if op.name == e.name or _same_name(op.name, e.name)], len(shared)


def _by_sequence_or_name(
    operators: list[Operator], events: list[HostEvent], notes: Notes
) -> tuple[MatchedRecords, int]:
    numbered = any(event.sequence >= 0 for event in events) and any(op.seq_id >= 0 for op in operators)
    matches, expected, ambiguous = by_alignment(operators, events, numbered)
    sliver = len(matches) < min(_LEAST_OVERLAP, len(operators), len(events))
    if numbered and (sliver or len(matches) < _CLOSE_AGREEMENT * expected):
        # Older profilers could not record both traces at once, so people recorded one step of each.
        by_name, expected_by_name, ambiguous_by_name = by_alignment(operators, events, False)
        if len(by_name) > len(matches) and len(by_name) >= _CLOSE_AGREEMENT * expected_by_name:
            matches = by_name
            expected = expected_by_name
            ambiguous = ambiguous_by_name
            notes.say(
                "guessed",
                "different_steps",
                "the two files are of different steps (their sequence numbers differ), so operators are matched by "
                "name, and their arguments are those of the host trace's step",
            )
    if ambiguous:
        notes.say(
            "guessed",
            "iteration_guessed",
            "iterations repeat with nothing to tell them apart; the first that fits was linked",
        )
    return matches, expected


def by_alignment(
    operators: list[Operator], events: list[HostEvent], numbered: bool
) -> tuple[MatchedRecords, int, bool]:
    # A span has its caller's thread in one file and a worker's in the other, so spans form a thread of their own.
    span_names = {event.name for event in events if event.kind is SPAN}
    host_threads: dict[int | None, list[Operator]] = defaultdict(list)
    kineto_threads: dict[int | None, list[HostEvent]] = defaultdict(list)
    for op in operators:
        host_threads[None if op.name in span_names else op.signature.tid].append(op)
    for event in events:
        kineto_threads[None if event.kind is SPAN else event.thread].append(event)
    # Only Kineto numbers the wrappers of backward functions.
    counted = {name: numbered and not name.startswith(BACKWARD_PREFIX) for name in {event.name for event in events}}
    host_keys: dict[int | None, list[Hashable]] = {
        tid: [(op.name, op.seq_id if counted.get(op.name) else NONE) for op in ops] for tid, ops in host_threads.items()
    }
    kineto_keys: dict[int | None, list[Hashable]] = {
        tid: [(e.name, e.sequence if counted[e.name] else NONE) for e in thread_events]
        for tid, thread_events in kineto_threads.items()
    }
    matches: MatchedRecords = []
    expected = 0
    ambiguous = False
    for host_tid, kineto_tid in _pair_threads(host_keys, kineto_keys):
        left = host_threads[host_tid]
        right = kineto_threads[kineto_tid]
        alignment = align(host_keys[host_tid], kineto_keys[kineto_tid])
        ambiguous |= alignment.ambiguous
        pairs = alignment.pairs
        expected += _overlap(pairs, len(left), len(right))
        matches += [(left[i], right[j]) for i, j in pairs]
        if pairs and len(pairs) < min(len(left), len(right)):
            matches += _respelled(pairs, left, right)
    return matches, expected, ambiguous


def _pair_threads(
    host: dict[int | None, list[Hashable]], kineto: dict[int | None, list[Hashable]]
) -> list[tuple[int | None, int | None]]:
    """The two files number threads differently; pair those that ran the same operators."""
    if len(host) == len(kineto) == 1:
        return [(next(iter(host)), next(iter(kineto)))]
    left = {tid: Counter(keys) for tid, keys in host.items()}
    right = {tid: Counter(keys) for tid, keys in kineto.items()}
    scores = {(a, b): sum((left[a] & right[b]).values()) for a in left for b in right}
    pairs = []
    for a, b in sorted(scores, key=lambda pair: -scores[pair]):
        if scores[a, b] and a in left and b in right:
            pairs.append((a, b))
            del left[a], right[b]
    return pairs


def _overlap(pairs: list[Pair], left: int, right: int) -> int:
    """Return how many operators should have matched: those from the time when both files were recording."""
    if not pairs:
        return min(left, right)
    (first_i, first_j) = pairs[0]
    (last_i, last_j) = pairs[-1]
    return min(first_i, first_j) + min(last_i - first_i, last_j - first_j) + min(left - last_i, right - last_j)


def _respelled(pairs: list[Pair], left: list[Operator], right: list[HostEvent]) -> MatchedRecords:
    """Match operators that face each other between two matches, and whose names differ only in spelling."""
    matches: MatchedRecords = []
    reach_before = min(pairs[0]) + 1
    reach_after = min(len(left) - pairs[-1][0], len(right) - pairs[-1][1])
    edges = [(pairs[0][0] - reach_before, pairs[0][1] - reach_before), *pairs]
    edges.append((pairs[-1][0] + reach_after, pairs[-1][1] + reach_after))
    for (i, j), (next_i, next_j) in pairwise(edges):
        if next_i - i == next_j - j > 1:
            facing = zip(left[i + 1 : next_i], right[j + 1 : next_j], strict=True)
            matches += [(op, e) for op, e in facing if op.name != e.name and _same_name(op.name, e.name)]
    return matches


def _compare_shapes(matches: MatchedRecords) -> tuple[int, int]:
    compared = 0
    different = 0
    for op, event in matches[:: max(1, len(matches) // _SHAPE_SAMPLE)]:
        if event.operator is not None:
            first = [parse_list(side.signature.input_shapes)[:1] for side in (op, event.operator)]
            if all(side and side[0] and isinstance(side[0], list) and type(side[0][0]) is int for side in first):
                compared += 1
                if first[0] != first[1]:
                    different += 1
    return compared, different
