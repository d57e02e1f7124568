"""What the instructions of a compiled program cost, read and communicate."""

import pytest
from xspace import BF16, F32, fields, listed

from chakra_tools.convert.events import CompiledComm
from chakra_tools.convert.read.xla.devices import Programs, Work
from chakra_tools.convert.read.xla.hlo import ArrayShape, CompiledModule, Instruction, bytes_of, instruction_in_text
from chakra_tools.convert.read.xla.planes import Label, Malformed
from chakra_tools.convert.read.xla.replica_groups import PERMUTE, Collective, groups_in_text
from chakra_tools.convert.read.xla.work import Communicator
from chakra_tools.notes import Notes

S32 = 4
PARAMETER, INDEX, WINDOW, CONVOLUTION, CHANNEL, TARGET, DOT, AFTER, CALLS, CONFIG = (
    9,
    13,
    15,
    16,
    26,
    28,
    30,
    37,
    38,
    43,
)


def shape_of(shape):
    """A list is a tuple of arrays."""
    if isinstance(shape, list):
        return fields((2, 13), (4, list(map(shape_of, shape))))
    return fields((2, shape[0]), (3, list(shape[1:])))


def proto_of(*computations, partitions=()):
    """An instruction is "name opcode operands...", a shape, and further fields. Computations count from 1."""
    encoded = []
    for number, body in enumerate(computations, 1):
        ids = {text.split()[0]: 100 * number + place for place, (text, *_) in enumerate(body)}
        instructions = []
        for text, shape, *more in body:
            name, opcode, *operands = text.split()
            head = (1, name), (2, opcode), (3, shape_of(shape)), (35, ids[name]), (36, [ids[one] for one in operands])
            instructions.append(fields(*head, *more))
        encoded.append(fields((2, instructions), (5, number), (6, max(ids.values()))))
    return fields((1, fields((3, encoded), (15, fields((3, listed(*partitions)))))))


def module_of(*computations, **more):
    return CompiledModule(proto_of(*computations, **more))


def cost_of(module, name="it"):
    found = module.instruction(name)
    return found.flops, found.bytes, found.family, found.dtype


OPERANDS = [
    ("x parameter", (BF16, 8, 5)),
    ("w parameter", (BF16, 5, 3)),
    ("table parameter", (F32, 100, 5)),
    ("rows parameter", (F32, 2, 5)),
    ("at parameter", (S32, 2)),
    ("image parameter", (BF16, 2, 6, 6, 3)),
    ("filter parameter", (BF16, 2, 2, 3, 7)),
    ("features parameter", (BF16, 2, 5, 5, 7)),
]
FEATURES = (CONVOLUTION, fields((4, 3)))
CONVOLVED = 2 * (2 * 5 * 5 * 7) * (2 * 2 * 3), 2 * (216 + 84 + 350), "convolution", "bfloat16"
GEMM = (TARGET, "__cublas$gemm")


@pytest.mark.parametrize(
    ("instruction", "cost"),
    [
        (("it add x x", (F32, 8, 5)), (40, 80 + 80 + 160, "elementwise", "float32")),
        (("it reduce x", [(F32, 8), (S32, 8)]), (16, 80 + 64, "reduction", "float32")),
        (("it transpose x", (BF16, 5, 8)), (40, 160, "copy", "bfloat16")),
        (("it gather table at", (F32, 2, 5)), (10, 40 + 8 + 40, "indexing", "float32")),
        (("it dynamic-update-slice table rows at", (F32, 100, 5)), (500, 40 + 40 + 8, "copy", "float32")),
        (("it scatter table at rows", (F32, 100, 5)), (500, 2 * 40 + 8 + 40, "indexing", "float32")),
        (("it dynamic-update-slice table rows", (BF16, 100, 5)), (500, 2000 + 40 + 1000, "copy", "bfloat16")),
        (("it scatter table rows", (BF16, 100, 5)), (500, 2000 + 40 + 1000, "indexing", "bfloat16")),
        (("it copy-start x", (BF16, 8, 5)), (40, 0, "elementwise", "bfloat16")),
        (("it negate x", (99, 8, 5)), (1, 0, "elementwise", "")),
        (
            ("it dot x table", (F32, 8, 100), (DOT, fields((1, 1)))),
            (2 * 800 * 5, 80 + 2000 + 3200, "matmul", "bfloat16"),
        ),
        (
            (
                "it custom-call x table",
                [(F32, 8, 100), (S32, 999)],
                GEMM,
                (CONFIG, '{"lhs_contracting_dimensions":["1"]}'),
            ),
            (2 * 800 * 5, 80 + 2000 + 3200, "matmul", "bfloat16"),
        ),
        (("it custom-call x w", (F32, 8, 3), GEMM), (0, 0, "", "")),
        (("it custom-call x", (F32, 8, 3), GEMM), (0, 0, "", "")),
        (("it ragged-dot x w", (F32, 8, 3)), (0, 0, "", "")),
        (("it while x", (BF16, 8, 5)), (0, 0, "", "")),
        (("it convolution image filter", (BF16, 2, 5, 5, 7), FEATURES), CONVOLVED),
        (
            ("it custom-call features filter", (BF16, 2, 6, 6, 3), FEATURES, (TARGET, "__cudnn$convBackwardInput")),
            CONVOLVED,
        ),
        (
            ("it custom-call image features", (BF16, 2, 2, 3, 7), FEATURES, (TARGET, "__cudnn$convBackwardFilter")),
            CONVOLVED,
        ),
        (
            ("it convolution image filter", (BF16, 2, 5, 5, 7), FEATURES, (WINDOW, fields((1, [fields((6, 2)), b""])))),
            (CONVOLVED[0] // 2, *CONVOLVED[1:]),  # every other input is a hole
        ),
    ],
)
def test_an_instruction_costs_what_it_computes_and_touches(instruction, cost):
    assert cost_of(module_of([*OPERANDS, instruction])) == cost


def test_a_fusion_has_the_flops_of_its_products_and_touches_only_what_it_slices():
    body = [
        ("a parameter", (F32, 100, 5)),
        ("b parameter", (BF16, 5, 3)),
        ("part slice a", (F32, 2, 5)),
        ("small dot part b", (F32, 2, 3), (DOT, fields((1, 1)))),
        ("large dot b part", (F32, 3, 2, 9), (DOT, fields((1, 0)))),
        ("sum all-reduce large", (F32, 3, 2, 9)),
    ]
    module = module_of([*OPERANDS, ("it fusion table w", (F32, 3, 2, 9), (CALLS, 2))], body)
    assert cost_of(module) == (2 * 6 * 5 + 2 * 54 * 5, 40 + 30 + 216, "matmul", "bfloat16")
    assert (module.instruction("it").hides_collective, module.instruction("small").hides_collective) == (True, False)
    assert [module.instruction_of_kernel(name) for name in ("it.kd", "other")] == ["it", ""]


def test_a_collective_has_its_inputs_bytes_and_says_what_its_ids_stand_for():
    pairs = (52, [fields((1, 0), (2, 1)), fields((1, 1), (2, 0))])
    instructions = [
        ("sum all-reduce x w", (F32, 1), (49, listed((0, 1)))),
        ("gather all-gather x", (F32, 1), (CHANNEL, 1)),
        ("ring collective-permute x", (F32, 1), (CHANNEL, 1), pairs),
        ("ragged ragged-all-to-all x", (F32, 1)),
        ("done all-reduce-done sum", (F32, 1)),
    ]
    assert list(module_of([*OPERANDS, *instructions]).collectives()) == [
        ("all_reduce", 80 + 30, ((0, 1),), "replica"),
        ("all_gather", 80, (), "replica of all partitions"),
        (PERMUTE, 80, ((0, 1), (1, 0)), "partition"),
        ("all_to_all", -1, (), "replica"),
    ]


def test_an_array_takes_whole_bytes_and_a_token_none():
    sizes = [bytes_of([ArrayShape(kind, (count,))]) for kind, count in (("s4", 3), ("s4", 16), ("u1", 1), ("pred", 3))]
    assert sizes == [2, 8, 1, 3]
    assert [bytes_of([ArrayShape(kind, ())]) for kind in ("token", "?")] == [0, -1]


def test_sources_are_found_through_tuples_loops_calls_and_branches():
    one = (F32, 1)
    main = [
        *((f"{name} negate", one) for name in ("a", "b", "c")),
        ("state tuple a b", one),
        ("loop while state", one, (CALLS, [2, 3])),
        ("second get-tuple-element loop", one, (INDEX, 1)),
        ("after_loop negate second", one, (AFTER, 102)),
        ("called call a b", one, (CALLS, 4)),
        ("after_call negate called", one),
        ("branch conditional a b c", one, (CALLS, [5, 6])),
        ("after_branch negate branch", one),
        ("kept opt-barrier state", one),
        ("first get-tuple-element kept", one, (INDEX, 0)),
        ("after_barrier negate first", one),
        ("mixed bitcast state", one),
        ("any get-tuple-element mixed", one, (INDEX, 0)),
        ("after_other negate any", one),
        ("nested tuple c state", one),
        ("inner get-tuple-element nested", one, (INDEX, 1)),
        ("leaf get-tuple-element inner", one, (INDEX, 0)),
        ("after_nested negate leaf", one),
    ]
    body = [
        ("carried parameter", one),
        ("left get-tuple-element carried", one, (INDEX, 0)),
        ("turn negate left", one),
        ("other negate", one),
        ("next tuple turn other", one),
    ]
    others = [
        [("in_condition negate", one)],
        [("argument parameter", one, (PARAMETER, 1)), ("in_call negate argument", one)],
        [("if_so parameter", one), ("in_first negate if_so", one)],
        [("if_not parameter", one), ("in_second negate if_not", one)],
    ]
    expected = {
        "turn": {"a", "turn"},
        "after_loop": {"b", "other", "c"},
        "in_call": {"b"},
        "after_call": {"in_call"},
        "in_first": {"b"},
        "in_second": {"c"},
        "after_branch": {"in_first", "in_second"},
        "after_barrier": {"a"},
        "after_other": {"a", "b"},
        "after_nested": {"a"},
        "unknown": set(),
    }
    module = module_of(main, body, *others)
    executed = {"a", "b", "c", "other", "in_condition", *expected}
    assert {name: set(module.sources(name, executed)) for name in expected} == expected


COSTS = {"model_flops": 70, "bytes_accessed": 30}
MATMUL = {"hlo_category": "convolution fusion"} | COSTS


@pytest.mark.parametrize(
    ("text", "stats", "expected"),
    [
        (
            "f32[4] add(f32[4] %a, f32[4] %b), x=(%c)",
            COSTS | {"flops": 9},
            Instruction("it", "add", 9, 30, "elementwise", operands=("a", "b")),
        ),
        ("f32[4] sort()", {"flops": -5, "bytes_accessed": -5}, Instruction("it", "sort", family="indexing")),
        (
            "f32[4] fusion(f32[4], bf16[3,2], s32[99])",
            MATMUL,
            Instruction("it", "fusion", 70, 30, "matmul", "bfloat16"),
        ),
        (
            "f32[4] fusion()",
            MATMUL | {"tf_op": "a/conv_general_dilated"},
            Instruction("it", "fusion", 70, 30, "convolution"),
        ),
        ("f32[4] custom-call()", {"tf_op": "flash_attention"}, Instruction("it", "custom-call", family="attention")),
        ("f32[4] custom-call()", {}, Instruction("it", "custom-call")),
        ("f32[4]{0:S(5)} copy-start(f32[4])", COSTS, Instruction("it", "copy-start", family="copy")),
        ("f32[4]{0:S(5)} copy(f32[4])", COSTS, Instruction("it", "copy", 70, 30, "copy", host_copy="DeviceToHost")),
        ("f32[4] copy(f32[4])", {}, Instruction("it", "copy", family="copy")),
    ],
)
def test_a_tpus_instruction_is_read_from_its_text_and_its_stats(text, stats, expected):
    assert instruction_in_text(Label(f"%it = {text}", stats)) == expected


@pytest.mark.parametrize(
    ("text", "stats", "collective"),
    [
        ("%a = f32[9] all-gather(f32[4] %x), replica_groups={{0,1}}", {}, ("all_gather", 16, ((0, 1),), "replica")),
        (
            "%a = f32[9] fusion(f32[4]), channel_id=1",
            {"hlo_category": "all-reduce"},
            ("all_reduce", 16, None, "replica of all partitions"),
        ),
        ("%all-to-all.1 = f32[9] async-start(), channel_id=1", {}, ("all_to_all", -1, None, "partition")),
        ("%a = f32[9] ragged-all-to-all(f32[4]), replica_groups={}", {}, ("all_to_all", -1, (), "replica")),
        ("%async-collective-start = f32[9] fusion(f32[4])", {}, ("unknown", 16, None, "replica")),
        ("%all-reduce.1 = f32[9] add(f32[4])", {}, None),
    ],
)
def test_a_collective_is_known_by_its_opcode_its_category_or_its_wrappers_name(text, stats, collective):
    assert instruction_in_text(Label(text, stats)).collective == collective


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("[3,2]<=[6]", ((0, 1), (2, 3), (4, 5))),
        ("[1,1]<=[1]", ((0,),)),
        ("mesh['a'=2,'b'=3] {'b'}", ((0, 1, 2), (3, 4, 5))),
        ("mesh['a'=1,'b'=2] {'a'}", ((0,), (1,))),
        ("mesh['a'=8] {'a':(2)2}", ((0, 2), (1, 3), (4, 6), (5, 7))),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {'b'}", ((3, 1), (2, 0))),
        ("mesh['a'=2,'b'=3], device_ids=([3,2]T(1,0)) {'b'}", ((0, 2, 4), (1, 3, 5))),
        ("mesh['a'=2] {'a','z'}", None),
        ("[1,2,3]<=[6]", None),
    ],
)
def test_groups_are_cut_from_a_count_or_along_the_axes_of_a_mesh(text, groups):
    assert groups_in_text(text) == groups


@pytest.mark.parametrize(
    "text",
    [
        "{{0,1},{}}",
        "{{0,99999999999}}",
        "[2,2]<=[6]",
        "[1,1]<=[0]",
        "[2,2]<=[2,2]T(0,0)",
        "mesh['a'=6] {'a':(2)2}",
        "mesh['a'] {}",
        "mesh['a'=2], device_ids=(0) {'a'}",
    ],
)
def test_groups_that_no_job_has_are_refused(text):
    with pytest.raises(Malformed):
        groups_in_text(text)


def resolved(collective, partitions=(), devices=(), rank=4):
    """Return the comm ops of one of six ranks, each with its members, and the notes."""
    programs = Programs([Label("m", {"Hlo Proto": proto_of(partitions=partitions)})] if partitions else [])
    notes = Notes()
    communicator = Communicator(rank, 6, {10: 0}, programs, notes)
    comms = communicator.comms("m", Work(0, 0, "", Instruction("it"), devices=devices), collective)
    members = {group["pg_name"]: group["ranks"] for group in communicator.listed_groups()}
    assert all(isinstance(comm, CompiledComm) and comm.bytes == collective.bytes for comm in comms)
    return [(comm.kind, members.get(comm.group), comm.peer) for comm in comms], [note.key for note in notes]


GRID = ((10, 1, 2), (3, 4, 5))  # two partitions of three replicas. Rank 4 is replica 1 of partition 1.
EVERYONE = list(range(6))
GUESS = ["assignment_unrecorded"]


@pytest.mark.parametrize(
    ("kind", "ids", "id_kind", "partitions", "expected", "notes"),
    [
        ("all_reduce", ((0, 1), (2,)), "replica", GRID, [([3, 4], -1)], []),
        ("all_reduce", (), "partition", GRID, [([1, 4], -1)], []),
        ("all_reduce", ((2,), (0, 1)), "replica of all partitions", GRID, [([0, 1, 3, 4], -1)], []),
        ("broadcast", ((0, 1, 2), (5, 3, 4)), "flattened", GRID, [([2, 4, 5], 5)], []),
        ("all_reduce", ((0, 1, 2, 3),), "replica", GRID, [(None, -1)], ["group_unrecorded"]),
        ("all_reduce", ((0, 2),), "replica", GRID, [(None, -1)], ["group_unrecorded"]),
        ("all_reduce", None, "replica", GRID, [(None, -1)], ["group_unrecorded"]),
        ("all_reduce", (), "replica", ((0, 1),), [(None, -1)], ["group_unrecorded"]),
        ("all_reduce", (), "replica", ((4, 1), (2,)), [(EVERYONE, -1)], []),
        ("all_reduce", (), "replica of all partitions", (), [(EVERYONE, -1)], []),
        ("all_reduce", ((0, 1, 2),), "replica", (), [([0, 2, 4], -1)], GUESS),
        ("all_to_all", ((0, 1, 2),), "partition", (), [([3, 4, 5], -1)], GUESS),
        ("all_reduce", ((0, 1), (2, 3, 4)), "flattened", (), [([2, 3, 4], -1)], GUESS),
    ],
)
def test_the_programs_assignment_or_else_the_order_of_ranks_turns_ids_into_ranks(
    kind, ids, id_kind, partitions, expected, notes
):
    assert resolved(Collective(kind, 8, ids, id_kind), partitions) == ([(kind, *rest) for rest in expected], notes)


def test_a_permute_is_a_send_and_a_receive_and_nothing_to_itself():
    ring = Collective(PERMUTE, 8, ((0, 1), (1, 2), (2, 0), (1, 1)), "replica")
    assert resolved(ring, GRID) == ([("send", EVERYONE, 5), ("recv", EVERYONE, 3)], [])
    assert resolved(ring._replace(id_kind="partition"), rank=0) == (
        [("send", EVERYONE, 1), ("recv", EVERYONE, 2)],
        GUESS,
    )
    assert resolved(ring) == ([], GUESS)


@pytest.mark.parametrize(
    ("kind", "devices", "expected"),
    [
        ("all_gather", (10, 4), ("all_gather", [0, 4], -1)),
        ("all_gather", (1, 2), ("all_gather", None, -1)),
        ("all_gather", (4, 6), ("all_gather", None, -1)),
        (PERMUTE, (10, 4), ("send_recv", None, -1)),
    ],
)
def test_the_devices_that_met_are_a_collectives_group(kind, devices, expected):
    notes = ["group_unrecorded"] * (expected[1] is None) + ["size_unrecorded"]
    assert resolved(Collective(kind, -1), devices=devices) == ([expected], notes)
