"""Find steps in a sequence of operators that repeats."""

from __future__ import annotations

_LEAST_DISTINCT = 3  # operators in a step; fewer are a loop within one
_LEAST_ALIKE = 0.8  # of the operators before the first whole step


def repeats(sequence: list[int]) -> list[int]:
    """Where each repeat starts; empty if the sequence is not a run of two or more steps.

    The repeats must reach its end, and what precedes them must look like another step. So the like layers of one
    pass, which have an embedding before them or a head after, are not taken for steps.
    """
    length, period = _repeating_tail(sequence)
    step = set(sequence[len(sequence) - period :])
    before = sequence[: len(sequence) - length]
    if len(step) < _LEAST_DISTINCT or 2 * length < len(sequence):
        return []
    if before and not (step.issubset(before) and sum(name in step for name in before) >= _LEAST_ALIKE * len(before)):
        return []
    first = len(sequence) - length // period * period if before else 0
    return list(range(first, len(sequence) - period + 1, period))


def _repeating_tail(sequence: list[int]) -> tuple[int, int]:
    """The length and the period of the longest tail that repeats, by Knuth, Morris and Pratt's table of borders."""
    backwards, borders, best = sequence[::-1], [0], (0, 0)
    for length, name in enumerate(backwards[1:], 2):
        border = borders[-1]
        while border and backwards[border] != name:
            border = borders[border - 1]
        borders.append(border + (backwards[border] == name))
        if 2 * borders[-1] >= length:
            best = length, length - borders[-1]
    return best
