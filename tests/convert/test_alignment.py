"""Two sequences that mostly agree are aligned, and so are the operators of the two traces."""

import numpy as np
import pytest
from helpers import keys, tensor

from chakra_tools import ChakraError
from chakra_tools.convert.capture import CAPTURE_KEY
from chakra_tools.convert.link.align import align
from chakra_tools.convert.link.linker import link_files


def aligned(left, right):
    alignment = align(*(np.array([ord(letter) for letter in text], np.int64) for text in (left, right)))
    return alignment.left.tolist(), alignment.right.tolist(), alignment.ambiguous


def kept(text):
    """Brackets hold what only this side has. Return the items, and the places of the others."""
    items, places, is_shared = [], [], True
    for letter in text:
        if letter in "[]":
            is_shared = letter == "]"
        else:
            places += [len(items)] * is_shared
            items.append(letter)
    return "".join(items), places


# Capitals occur once, and so are anchors. A run of them can also be one.
PAIRS = [
    ("", "[abc]"),
    ("[abc]", "[xyz]"),
    ("abcabc", "abcabc"),
    ("abababab", "[b]abababab"),
    ("AB[Z]CD", "[Z]ABCD"),
    ("[Y]AB[Z]CDE[W]", "A[W]BC[Y]D[Z]E"),
    ("Aab[x]abB", "Aab[y]abB"),
    ("A[x]abab[x]B", "A[y]abab[yy]B"),
    ("ab[xx]abcAabc[x]abc", "ab[y]abcAabc[yyy]abc"),
    ("abc[x]A[x]abc", "abcAabc"),
    ("cA[x]abc", "c[yy]A[yabyy]abc"),  # two items that agree by chance are no match
    ("cA[x]abc[d]", "cA[y]abc[yyabc]"),
    ("[ab]A[x]a", "A[yy]a"),
    ("a[x]A[ab]", "a[yy]A"),
    ("aA[" + 48 * "x" + "]aaa", "aAaaa"),
    ("aA[" + 49 * "x" + "aaa]", "aA[aaa]"),
    ("Aaa[" + 60 * "x" + "]bbB", "Aaa[" + 70 * "y" + "]bbB"),
    ("Aaa[" + 60 * "x" + "]ccc[x]bbbB", "Aaa[y]ccc[yy]bbbB"),
    ("[xx]aabbababbbaabaaa", "[yyy]aabbababbbaabaaa[yy]"),
]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("pair", PAIRS, ids=range(len(PAIRS)))
def test_all_that_both_sides_have_in_order_is_matched(pair, swapped):
    (left, of_left), (right, of_right) = map(kept, pair[::-1] if swapped else pair)
    assert aligned(left, right) == (of_left, of_right, False)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("short", "long", "is_ambiguous"),
    [
        ("abab", "[xx]abab[ab]", True),
        ("abababababab", "abababababab[ababab]", True),
        ("abababababab", "abababababab[ababa]", False),
        ("[zz]abababab", "[xxxxx]abababab[abab]", True),
    ],
)
def test_a_sequence_that_only_repeats_is_matched_where_it_first_fits(short, long, is_ambiguous, swapped):
    (left, of_left), (right, of_right) = map(kept, (long, short) if swapped else (short, long))
    assert aligned(left, right) == (of_left, of_right, is_ambiguous)


def twins(trace, host, kineto, host_numbers=None, kineto_numbers=None, tid=1):
    """Add operators that each file has alone. The host's have their place as a tensor's size."""
    trace.ids = False
    for place, name in enumerate(host):
        seq = host_numbers[place] if host_numbers else -1
        trace.op(f"aten::{name}", 0, 0, tensor(place + 1), kineto=False, seq=seq, tid=tid)
    for place, name in enumerate(kineto):
        seq = kineto_numbers[place] if kineto_numbers else -1
        trace.op(f"aten::{name}", 10 * place + tid, 5, twin=False, seq=seq, tid=100 - tid)
    return trace


def places(linked):
    shapes = (linked.operators.record(row).signature.input_shapes for row in linked.events.operator)
    return [int(text.strip(b"[]") or 0) - 1 for text in shapes]


def test_a_respelled_name_stays_unmatched_where_the_files_have_unlike_counts_between_matches(trace):
    linked = twins(trace, ["A", "B", "c d", "x", "C", "D"], ["A", "B", "c_d", "C", "D"]).link()
    assert places(linked) == [0, 1, -1, 4, 5]


def test_names_that_kineto_respells_are_matched_where_they_face_each_other(trace):
    host = ["a b", "A", "B", "c d", "C", "D", "x", "e f", "E", "F", "g h"]
    kineto = ["a_b", "A", "B", "c_d", "C", "D", "e_f", "E", "F", "g_h"]
    linked = twins(trace, host, kineto).link()
    assert places(linked) == [0, 1, 2, 3, 4, 5, -1, 8, 9, 10]
    assert [(note.key, note.count) for note in linked.notes] == [("operators_without_twin", 2)]
    assert (linked.matching.method, linked.matching.operators, linked.matching.matched) == ("alignment", 10, 9)


@pytest.mark.parametrize(
    ("host", "kineto", "is_linked"),
    [
        ("aaAbBcc", "ddddAeBf", False),  # 2 of the 6 in the time that both recorded
        ("aAbBC", "ddddAeeBCff", True),
        ("aAbBCc", "dAeBCfff", True),  # 3 of 6
        ("aAbBCcc", "dAeBCfff", False),
        ("aAbbBCc", "dAeeBCf", False),
        ("aaAbBCc", "ddAeBCf", False),
    ],
)
def test_half_of_the_operators_from_the_time_that_both_recorded_must_match(trace, host, kineto, is_linked):
    if is_linked:
        assert twins(trace, host, kineto).link().matching.matched == 3
    else:
        with pytest.raises(ChakraError, match=r"operators agree \(sequence numbers none against none\)"):
            twins(trace, host, kineto).link()


@pytest.mark.parametrize(("first", "expected"), [(10, range(10, 20)), (19, range(10)), (50, range(10))])
def test_sequence_numbers_choose_the_step_unless_the_files_share_only_a_sliver(trace, first, expected):
    linked = twins(
        trace, "abcdefghij" * 2, "jbcdefghij" if first == 19 else "abcdefghij", range(20), range(first, first + 10)
    ).link()
    assert places(linked)[-9:] == list(expected)[-9:]
    assert ("different_steps" in keys(linked.notes), "iteration_guessed" in keys(linked.notes)) == (first != 10,) * 2


def test_the_error_for_unrelated_files_gives_their_sequence_numbers(trace):
    with pytest.raises(
        ChakraError, match=r"only 0 of their 3 and 2 operators agree \(sequence numbers 0 to 4 against 7 to 9"
    ):
        twins(trace, "abc", "de", [4, -1, 0], [7, 9]).link()


def test_threads_are_paired_by_what_they_ran(trace):
    twins(twins(trace, "aaaaab", "bccd", tid=1), "bccd", "aab", tid=2)
    linked = twins(trace, "x", "y", tid=3).link()
    by_thread = {99: [], 98: [], 97: []}
    for thread, place in zip(linked.events.thread.tolist(), places(linked), strict=True):
        by_thread[thread].append(place)
    assert by_thread == {99: [0, 1, 2, 3], 98: [3, 4, 5], 97: [-1]}


@pytest.mark.parametrize(("same", "other", "is_linked"), [(0, 2, True), (2, 3, False), (3, 3, True)])
def test_files_whose_shapes_mostly_differ_are_of_unrelated_runs(trace, same, other, is_linked):
    for place, dims in enumerate([[4]] * same + [[5]] * other + [[], [[5]]]):
        trace.op(
            "aten::a",
            10 * place,
            5,
            tensor(4),
            tensor(9),
            named={"Input Dims": [dims, [1]], "Input type": ["float"] * 2},
        )
    if is_linked:
        assert trace.link().matching.matched == same + other + 2
    else:
        with pytest.raises(ChakraError, match="3 of 5 sampled operators have other input shapes"):
            trace.link()


def test_one_step_of_the_execution_trace_serves_each_step_where_the_shapes_agree(trace):
    names = ["aten::a", "aten::b", "c10d::alltoall_", "aten::c"]
    for place, name in enumerate(names):
        trace.op(name, 0, 0, tensor(place + 1), tensor(7), kineto=False, seq=99)
    for number in range(2):
        trace.op(f"ProfilerStep#{number}", 100 * number, 100, twin=False)
        for place, name in enumerate(names):
            dims = {"Input Dims": [[9 if (number, place) == (1, 1) else place + 1], []], "Input type": ["float", ""]}
            trace.op(name, 100 * number + 10 * place + 1, 5, twin=False, seq=number, named=dims if place else {})
    device, host = trace.write()
    device.write_text(f'{{"{CAPTURE_KEY}": {{"detail": "split"}}, {device.read_text()[1:]}')
    linked = link_files(device, host)
    records = [linked.operators.record(row) for row in linked.events.operator]
    copies = {row: (record.id, record.rf_id, record.seq_id) for row, record in enumerate(records) if record.id}
    assert copies == {1: (14, 0, 0), 2: (15, 0, 0), 4: (16, 0, 0), 6: (17, 0, 1), 9: (18, 0, 1)}
    assert [(note.key, note.count) for note in linked.notes] == [("twins_differ", 1)]
