"""How each kind of damaged JSON is mended, and where the damage is said to be."""

import gzip
import json

import pytest
from tables import OPTIONS

from chakra_tools import ChakraError
from chakra_tools.convert.read.document import Document, NamedArrays
from chakra_tools.convert.read.mend import mend_value
from chakra_tools.convert.read.mend_errors import CutShort, TooDeep
from chakra_tools.notes import Notes

RAW = "raw quotes, backslashes or newlines in strings"
STRAY, EXTRA, MISSING, BRACKETS = "stray characters", "extra commas", "missing commas", "missing brackets"


@pytest.mark.parametrize(
    ("text", "value", "faults"),
    [
        ('{"a": [1, -2.5e3, true, null], "b": {}}', {"a": [1, -2500, True, None], "b": {}}, {}),
        ("7", 7, {}),
        ('"a\\"b"', 'a"b', {}),
        ("[,1]", [1], {EXTRA: 2}),
        ("[1,,2]", [1, 2], {EXTRA: 4}),
        ("[1,2,]", [1, 2], {EXTRA: 5}),
        ("[1,2 3]", [1, 2, 3], {MISSING: 5}),
        ('{"a":1 "b":2}', {"a": 1, "b": 2}, {MISSING: 7}),
        ("[1:,2]", [1, 2], {STRAY: 2}),
        ('{"a":[1}', {"a": [1]}, {BRACKETS: 7}),
        ('[{"a":[1},2]', [{"a": [1]}, 2], {BRACKETS: 8}),
        ("[[1},2]", [[1], 2], {BRACKETS: 3}),
        ('[{"a":1 {"b":2}]', [{"a": 1}, {"b": 2}], {BRACKETS: 8, MISSING: 8}),
        ("{a:1}", {"a": 1}, {STRAY: 1}),
        ('{ab":1}', {"ab": 1}, {STRAY: 1}),
        ('{"a\\x":1}', {"a\\x": 1}, {STRAY: 1}),
        ('{"a" 1}', {"a": 1}, {STRAY: 5}),
        ('{"a":,"b": "c":1}', {"a": None, "b": None, "c": 1}, {"keys with no value": 5, MISSING: 11}),
        ("[NaN,-nan(ind),Infinity,-inf,+inf]", ["nan", "nan", "inf", "-inf", "inf"], {"bare nan or inf": 1}),
        ("[x,01]", ["x", "01"], {STRAY: 1}),
        ('["a"b", "é\\x"]', ['a"b', "é\\x"], {RAW: 1}),
        ('{"a":"x", y", "b":1}', {"a": 'x", y', "b": 1}, {RAW: 5}),
        ('{"name":"f({"k": "v", "l": 1})", "ts":1}', {"name": 'f({"k": "v", "l": 1})', "ts": 1}, {RAW: 8}),
        ('{"name":"k": 1", "ts":1}', {"name": 'k": 1', "ts": 1}, {RAW: 8}),
        ('{"name":"[","k":"v", "ts":1}', {"name": '[","k":"v', "ts": 1}, {RAW: 8}),
        ('{"name":"f", "k":"v", "ts":1}', {"name": "f", "k": "v", "ts": 1}, {}),
        ('{"name":"[", "k":{"name":"g", "ts":1}}', {"name": "[", "k": {"name": "g", "ts": 1}}, {}),
        ('{"k":{"name":"[", "l":"v", "ts":1}}', {"k": {"name": "[", "l": "v", "ts": 1}}, {}),
    ],
)
def test_a_damaged_value_is_mended_and_the_first_place_of_each_fault_is_kept(text, value, faults):
    mended = mend_value(text)
    assert (json.loads(mended.text), mended.end, mended.faults) == (value, len(text), faults)


@pytest.mark.parametrize("text", ["", "[1,", "[12", '{"a"', '["ab', '["a"b', '["' + "x" * 20_000])
def test_a_value_that_the_text_does_not_finish_is_cut_short(text):
    with pytest.raises(CutShort):
        mend_value(text)


def test_a_string_whose_true_end_is_too_far_off_ends_at_its_next_quote():
    assert json.loads(mend_value('["a"' + "x" * 20_000 + ',"b"]').text) == ["a", "x" * 20_000, "b"]
    assert json.loads(mend_value('["a"' + "x" * 16_000 + '"]').text) == ['a"' + "x" * 16_000]


def test_endless_nesting_is_refused():
    with pytest.raises(TooDeep):
        mend_value("[" * 100_000)


@pytest.fixture
def read(tmp_path):
    def records_header_and_notes(text):
        (tmp_path / "f").write_bytes(text.encode() if isinstance(text, str) else text)
        notes = Notes()
        document = Document(tmp_path / "f", OPTIONS, notes)
        records = [record["ph"] for batch in document.batches(dict[str, int]) for record in batch]
        return records, document.header, [str(note).replace("f: ", "", 1) for note in notes]

    return records_header_and_notes


HEAD, ONE, TWO = '{"traceEvents":[', '{"ph":1}', '{"ph":2}'  # of 16, 8 and 8 bytes
BESIDE, BETWEEN = (f"left out: unreadable stretches {where} records" for where in ("beside the", "between"))


@pytest.mark.parametrize(
    ("text", "records", "header", "notes"),
    [
        (f'{{"a":1,"traceEvents":[{ONE},{TWO}],"b":2}}\0', [1, 2], {"a": 1, "b": 2}, []),
        (f"{HEAD},{ONE},,{TWO},]}}", [1, 2], {}, ["repaired: extra commas, first at byte 17: 3"]),
        (f"{HEAD}{ONE}{TWO}]}}", [1, 2], {}, ["repaired: missing commas, first at byte 24: 1"]),
        (
            f"{HEAD}{ONE},]{TWO},{TWO}]}}",
            [1, 2, 2],
            {},
            [f"{BETWEEN}, first at byte 25: 1", "repaired: missing commas, first at byte 26: 1"],
        ),
        (f'{HEAD}{ONE},{{"ph":"2"}}]}}', [1, 2], {}, ["repaired: numbers written as text, first at byte 25: 1"]),
        (f'{HEAD}{ONE},{{"ph":2,}}]}}', [1, 2], {}, ["repaired: extra commas, first at byte 33: 1"]),
        (
            f'{HEAD}{{"ph":[]}},{TWO}]}}',
            [2],
            {},
            ["left out: records with a missing or mistyped field, first at byte 16: 1"],
        ),
        (f"{HEAD}{ONE}]", [1], {}, ["repaired: missing brackets, first at byte 25: 1"]),
        (f'{HEAD}{ONE}],"b":2', [1], {"b": 2}, ["repaired: missing brackets, first at byte 31: 1"]),
        (f'{{"a":1,,"traceEvents":[{ONE}]}}', [1], {"a": 1}, ["repaired: extra commas, first at byte 8: 1"]),
        (f" [{ONE}] x", [1], {}, [f"{BESIDE}, first at byte 11: 1"]),
        (f'{{"nodes":[1],"traceEvents":[{ONE}]}}', [1], {"nodes": [1]}, []),
        ('{"nodes":[],"schema":"1"}', [], {"schema": "1"}, []),
        (
            f'{{"schema":"1","nodes":[{ONE},',
            [1],
            {"schema": "1"},
            ["repaired: it was never closed (it ends at byte 32); all 1 nodes are kept"],
        ),
    ],
)
def test_damage_around_the_records_is_reported_at_its_byte(read, text, records, header, notes):
    assert read(text) == (records, header, notes)


@pytest.mark.parametrize(("tail", "lost"), [('{"ph', 4), ("", 0)])
@pytest.mark.parametrize("count", [2, 100_000])
def test_a_cut_file_says_how_many_records_are_whole(read, count, tail, lost):
    records, _, (note,) = read(HEAD + f"{ONE}," * count + tail)
    size = 16 + 9 * count + lost
    assert len(records) == count
    assert note.startswith(f"warning: it is cut short at byte {size:,}: {count:,} whole records are kept; {lost} bytes")


def test_damage_deep_in_a_long_file_is_reported_at_its_byte(read):
    stretch = f"{ONE}," * 70_000
    records, _, notes = read(f'{HEAD}{stretch}{{"ph":2,}},{stretch}{TWO}{TWO},{stretch}{ONE}]}}')
    assert (len(records), sum(records)) == (3 * 70_000 + 4, 3 * 70_000 + 7)
    assert notes == [
        f"repaired: extra commas, first at byte {16 + 630_000 + 8:,}: 1",
        f"repaired: missing commas, first at byte {16 + 630_000 + 10 + 630_000 + 8:,}: 1",
    ]


def test_a_gzip_stream_without_its_checksum_is_warned_of(read):
    records, _, (note,) = read(gzip.compress(f"{HEAD}{ONE}]}}".encode())[:-4])
    assert records == [1] and "its checksum is gone" in note


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" \n", "is empty"),
        ("text", "is not JSON"),
        ('{"a":', "is unreadable JSON"),
        ('{"nodes":[1]}', "has neither"),
        ("[1]", "holds no trace records"),
    ],
)
def test_a_file_without_records_is_refused_with_what_it_is(read, text, words):
    with pytest.raises(ChakraError, match=words):
        read(text)


@pytest.mark.parametrize(("end", "notes_count"), [("]}", 0), ("]", 1)])
def test_named_arrays_are_found_between_long_stretches_of_other_text(tmp_path, end, notes_count):
    filler = "x" * 300_000
    content = {"x": filler, "a": [{"n": 1}, {"n": 2}], "c": [{"n": 3}], "y": filler, "b": [{"n": 2}], "z": []}
    (tmp_path / "f").write_text(json.dumps(content).removesuffix("]}") + end)
    notes = Notes()
    arrays = NamedArrays(tmp_path / "f", OPTIONS, notes).arrays({"a": dict, "b": dict})
    assert [(key, record["n"]) for key, batch in arrays for record in batch] == [("a", 1), ("a", 2), ("b", 2)]
    assert len(list(notes)) == notes_count
