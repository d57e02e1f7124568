"""Find steps in a sequence of operators that repeats."""

from __future__ import annotations

_LEAST_DISTINCT = 3  # operators in a step; fewer are a loop within one
_LEAST_ALIKE = 0.8  # of the operators before the first whole step


def repeats(sequence: list[int]) -> list[int]:
    """Return where each repeat starts, or nothing if the sequence is not a run of two or more steps.

    The repeats must reach its end, and what precedes them must look like another step. So the equal layers of one
    pass, which have an embedding before them or a head after, are not taken for steps.
    """
    tail_length, period = _repeating_tail(sequence)
    in_a_step = set(sequence[len(sequence) - period :])
    before = sequence[: len(sequence) - tail_length]
    if len(in_a_step) < _LEAST_DISTINCT or 2 * tail_length < len(sequence):
        return []
    first = 0
    if before:
        familiar = [name for name in before if name in in_a_step]
        if not in_a_step.issubset(before) or len(familiar) < _LEAST_ALIKE * len(before):
            return []
        first = len(sequence) - tail_length // period * period
    return list(range(first, len(sequence) - period + 1, period))


def _repeating_tail(sequence: list[int]) -> tuple[int, int]:
    """Return the length and the period of the longest tail that repeats, by Knuth, Morris and Pratt's borders."""
    backwards = sequence[::-1]
    borders = [0]
    best = (0, 0)
    for length, name in enumerate(backwards[1:], 2):
        border = borders[-1]
        while border and backwards[border] != name:
            border = borders[border - 1]
        if backwards[border] == name:
            border += 1
        borders.append(border)
        if 2 * border >= length:
            best = (length, length - border)
    return best
