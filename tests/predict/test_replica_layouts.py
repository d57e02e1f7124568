"""Which groups are data parallel, and where further replicas go."""

from fractions import Fraction

import pytest
from helpers import Trace, loaded, read_job, tensor
from tables import counts

from chakra_tools import ChakraError, load
from chakra_tools.notes import Notes
from chakra_tools.predict.edits import replicas
from chakra_tools.predict.edits.data_parallel_groups import find_replicas, group_roles
from chakra_tools.predict.edits.replicas import copied_ranks, lay_out

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
PAIRS, ACROSS = {"a": (0, 1), "b": (2, 3)}, {"c": (0, 2), "d": (1, 3)}


def job_of(folder, groups, calls, world=4, ranks=None, descriptions=None):
    """A call is its phase, its kind, the groups that make it, and its elements of four bytes."""
    traces = []
    for rank in ranks or range(world):
        own = {name: members for name, members in groups.items() if rank in members}
        trace = (
            Trace(folder, rank, world, own).op("ProfilerStep#1", 0, 1000).op("aten::mm", 1, 5).op(BACKWARD, 500, 400)
        )
        for group in trace.info["pg_config"]:
            group["pg_desc"] = (descriptions or {}).get(group["pg_name"], "")
        for number, (phase, kind, names, elements) in enumerate(calls, 1):
            at = 20 * number + 500 * (phase == "backward")
            for name in own.keys() & set(names):
                members = own[name]
                trace.collective(
                    kind,
                    at,
                    at + 500,
                    10,
                    tensor(elements),
                    seq=number,
                    group=name,
                    local=members.index(rank),
                    size=len(members),
                )
        traces.append(trace)
    return loaded(*traces)


MESH = [("forward", "allreduce", "ab", 64), ("backward", "allreduce", "cd", 64)]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """Ranks 0 and 1 are one replica, in which each holds a half of the weights; FSDP shards those further."""
    calls = [*MESH, ("backward", "_allgather_base", "cd", 10), ("backward", "_reduce_scatter_base", "cd", 64)]
    return job_of(tmp_path_factory.mktemp("mesh"), PAIRS | ACROSS, calls)


def test_a_group_s_role_comes_from_what_it_reduces_and_when(tmp_path):
    calls = [
        *MESH,
        ("forward", "allreduce", "cd", 63),
        ("forward", "broadcast", "cd", 64),
        ("backward", "all_to_all", "ab", 64),
    ]
    roles = group_roles(job_of(tmp_path, PAIRS | ACROSS, calls)._job)
    found = {
        name: (role.reduces_in_forward, role.reduces_gradients, role.exchanges, role.is_tensor_parallel)
        for name, role in roles.items()
    }
    assert found == dict.fromkeys("ab", (2, False, True, True)) | dict.fromkeys("cd", (0, True, False, False))


@pytest.mark.parametrize(
    ("name", "peers", "tensor_parallel"), [(None, ACROSS, "ab"), ("d", ACROSS, "ab"), ("a", PAIRS, "")]
)
def test_a_named_group_stands_for_those_with_its_spacing(mesh, name, peers, tensor_parallel):
    notes = Notes()
    found = find_replicas(mesh._job, name, notes)
    assert found == ({rank: group for group in peers.values() for rank in group}, set(tensor_parallel), False)
    assert list(counts(notes)) == ["looks_tensor_parallel"] * (name == "a")


def test_untraced_ranks_are_taken_to_be_spaced_like_the_traced_ones(tmp_path):
    notes = Notes()
    job = job_of(tmp_path, {"c": (1, 3)}, MESH, world=8, ranks=[1])
    assert set(find_replicas(job._job, None, notes).peers.values()) == {(0, 2), (1, 3), (4, 6), (5, 7)}
    assert list(counts(notes)) == ["ranks_alike"]


@pytest.mark.parametrize(
    ("groups", "calls", "words"),
    [
        (PAIRS | ACROSS, [("backward", "allreduce", "ab", 64), MESH[1]], "both reduce gradients"),
        ({"c": (0, 2)}, MESH, "do not share out all the ranks evenly"),
        (PAIRS, MESH, "no group reduces gradients, and group a looks tensor parallel"),
        (PAIRS, [("forward", "all_to_all", "ab", 64), ("backward", "allreduce", "ab", 64)], "also exchanges data"),
    ],
)
def test_a_job_whose_replicas_are_unclear_is_refused(tmp_path, groups, calls, words):
    with pytest.raises(ChakraError, match=words) as caught:
        find_replicas(job_of(tmp_path, groups, calls)._job, None, Notes())
    assert "record_shapes" not in str(caught.value)


def layout_of(job, ranks):
    return lay_out(job._job, find_replicas(job._job, None, Notes()), ranks)


def test_new_replicas_copy_the_traced_ones_in_turn(mesh):
    layout = layout_of(mesh, 10)
    assert layout.copies == {0: {0: 0, 2: 4, 4: 8}, 1: {0: 1, 2: 5, 4: 9}, 2: {1: 2, 3: 6}, 3: {1: 3, 3: 7}}
    assert layout.widened == {"c": (0, 2, 4, 6, 8), "d": (1, 3, 5, 7, 9)}
    assert (layout.groups_like((2, 3)), layout.groups_like((3, 11))) == ([(2, 3), (6, 7)], [(3, 11)])
    shares = [layout.input_share(*call) for call in (("all_gather", "c"), ("all_gather", "a"), ("all_reduce", "c"))]
    assert shares == [Fraction(2, 5), 1, 1]
    assert copied_ranks((0, 1, 2, 3), layout)[4:8] == [(0, 2), (1, 2), (2, 3), (3, 3)]
    assert copied_ranks((1, 2, 3), layout)[:6] == [(2, 0), (3, 0), (2, 1), (3, 1), (2, 2), (3, 2)]
    with pytest.raises(ChakraError, match="the first lacks ranks 0"):
        copied_ranks((1, 2), layout)


@pytest.mark.parametrize(("ranks", "advice"), [(2, "such as 4 or 6"), (9, "such as 8 or 10")])
def test_a_number_of_ranks_that_is_no_whole_replicas_is_refused_with_two_that_are(mesh, ranks, advice):
    with pytest.raises(ChakraError, match=advice):
        layout_of(mesh, ranks)


def test_a_copied_rank_has_its_own_replica_s_groups_and_a_smaller_shard(mesh, tmp_path):
    mesh.scale(6).save(tmp_path / "wider")
    graphs = read_job(tmp_path / "wider")
    groups = {rank: {group.name: group.ranks for group in graphs[rank].info.groups} for rank in (1, 5)}
    assert groups == {1: {"a": (0, 1), "d": (1, 3, 5)}, 5: {"a in replica 2": (4, 5), "d": (1, 3, 5)}}
    assert [node.comm.bytes for node in graphs[5].nodes if node.comm] == [256, 256, 27, 256]  # 40 x 2 / 3, rounded up
    copies = {
        rank: note.text for rank, graph in graphs.items() for note in graph.info.account.notes if note.key == "replica"
    }
    assert copies == {4: "a copy of rank 0", 5: "a copy of rank 1"}


def test_more_graphs_than_memory_holds_are_refused(mesh, monkeypatch):
    """A node takes 150 bytes, a comm op 1,500 and a rank 10,000."""
    for_each = 150 * len(mesh._job.nodes) // 4 + 4 * 1500 + 10_000
    monkeypatch.setattr(replicas, "available_memory", lambda: 1000 * for_each)
    replicas.refuse_too_large(mesh._job, 1000)
    with pytest.raises(ChakraError, match="About 1,000 ranks fit"):
        replicas.refuse_too_large(mesh._job, 1001)


@pytest.mark.parametrize(
    ("groups", "calls", "descriptions", "is_one"),
    [
        ({"a": (0, 1)}, [("forward", "allreduce", "a", 64), ("backward", "allreduce", "a", 64)], {}, True),
        ({"a": (0, 1)}, [("backward", "allreduce", "a", 64)], {"a": "embedding"}, True),
        ({"a": (0, 1)}, [("backward", "all_to_all", "a", 64)], {}, True),
        ({"a": (0, 1)}, [("backward", "allreduce", "a", 64)], {}, False),
        ({"a": (0, 1)}, [("backward", "broadcast", "a", 64)], {"a": "data_parallel"}, False),
    ],
)
def test_a_job_is_one_replica_if_no_group_can_be_data_parallel(tmp_path, groups, calls, descriptions, is_one):
    found = find_replicas(job_of(tmp_path, groups, calls, 2, descriptions=descriptions)._job, None, Notes())
    assert found.peers == ({0: (0,), 1: (1,)} if is_one else {0: (0, 1), 1: (0, 1)})
    assert found.lacks_all_reduce == is_one


@pytest.mark.parametrize(
    ("inner", "peers"),
    [
        ({"a": (0, 1), "b": (2, 3), "c": (4, 5), "d": (6, 7)}, [(0, 2, 4, 6), (1, 3, 5, 7)]),
        ({"a": (0, 2), "b": (1, 3), "c": (4, 6), "d": (5, 7)}, [(0, 4), (1, 5), (2, 6), (3, 7)]),
    ],
)
def test_ranks_that_a_context_parallel_group_joins_are_in_one_replica(tmp_path, inner, peers):
    calls = [("forward", "all_to_all", "abcd", 64), ("backward", "allreduce", "w", 64)]
    descriptions = dict.fromkeys(inner, "context_parallel") | {"w": "data_parallel"}
    job = job_of(tmp_path, inner | {"w": tuple(range(8))}, calls, 8, descriptions=descriptions)
    assert sorted(set(find_replicas(job._job, None, Notes()).peers.values())) == peers


def test_collectives_from_before_the_profile_do_not_make_a_group_tensor_parallel(public):
    """In this job some of them run beside the first forward pass."""
    assert len(load(public.parent / "jobs" / "nanogpt-compiled").scale(16).prediction.ranks) == 8
