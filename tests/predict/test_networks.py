"""Whole jobs on fat trees: shared links, the level that limits, traffic, merged jobs and plans.

The jobs only communicate. Each GPU has 10 GB/s between nodes of two, of which a collective attains 9.5.
"""

import csv
import io

import pytest

from chakra_tools import ChakraError, Cluster, WhatIf, check_job, convert_job, load, merge, plan
from chakra_tools.api.plan import plan_figures
from chakra_tools.cli.main import main
from chakra_tools.job.kinds import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, COLLECTIVE, RECV, REDUCE_SCATTER, SEND
from sample_traces.generator import Job
from tests.helpers import (
    SAMPLES,
    Trace,
    chakra_json,
    foreign_job,
    foreign_node,
    generated,
    invoke,
    keys,
    loaded,
    saved,
    step,
)
from tests.helpers import tensor as input_tensor

pytestmark = pytest.mark.usefixtures("paper_network")
FLAT = Cluster(2, 3000, 10, 0)
GB = 10**9
ONE_GB_US = GB / 9500


def collective(node_id, size, group="0", kind=ALL_GATHER, after=()):
    return foreign_node(node_id, COLLECTIVE, after, us=0, comm_type=kind, comm_size=size, pg_name=group)


def timed(folder, *ranks, groups=None):
    load(foreign_job(folder / "untimed", *ranks, groups=groups)).timed("h100-sxm", FLAT).save(folder / "job")
    return load(folder / "job")


def two_pairs(folder, sizes, delay_us=0):
    """Ranks 0 and 2 gather, and so do 1 and 3, after a delay."""
    second = [foreign_node(1, us=delay_us), collective(2, sizes[1], "2", after=[1])]
    return timed(folder, *[[collective(1, sizes[0], "1")], second] * 2, groups={"1": [0, 2], "2": [1, 3]})


def ring_of_two_nodes(folder, size=4 * GB):
    """Each card sends 1.5 GB."""
    return timed(folder, *[[collective(1, size, kind=REDUCE_SCATTER)]] * 4)


def test_a_full_fat_tree_with_adaptive_routing_changes_nothing(sample):
    job = load(sample)
    flat = {"gpus_per_node": 2, "inter_node_bandwidth": 5}
    assert step(job, gpus_per_leaf=2, gpus_per_pod=4, **flat) == step(job, **flat)
    assert step(job, gpus_per_leaf=2, oversubscription=2, **flat) > step(job, **flat)


def test_like_groups_that_run_together_share_an_uplink(tmp_path):
    job = two_pairs(tmp_path, (GB, GB))
    result = job.replay(WhatIf(gpus_per_leaf=2, oversubscription=2))
    assert (result.baseline_step_us, result.step_us) == pytest.approx((ONE_GB_US, 2 * ONE_GB_US), 1e-3)
    assert next(iter(result.network_levels_us.items())) == ("leaves", pytest.approx(2 * ONE_GB_US, 1e-3))


def test_unlike_collectives_share_an_uplink_while_both_run(tmp_path):
    result = two_pairs(tmp_path, (GB, 3 * GB)).replay(WhatIf(gpus_per_leaf=2, oversubscription=2))
    assert [rank.simulated_us for rank in result.ranks[:2]] == pytest.approx([2 * ONE_GB_US, 4 * ONE_GB_US], 5e-3)
    assert next(iter(result.network_levels_us)) == "leaves"


def test_like_groups_that_run_one_after_the_other_share_nothing(tmp_path):
    job = two_pairs(tmp_path, (GB, GB), delay_us=200_000)
    windows = [rank.simulated_us for rank in job.replay(WhatIf(gpus_per_leaf=2, oversubscription=2)).ranks]
    assert windows[:2] == pytest.approx([ONE_GB_US, 200_000 + ONE_GB_US], 1e-3)


def test_sends_that_go_opposite_ways_do_not_share(tmp_path):
    def job_of(folder, senders):
        def node(rank):
            sender = rank if rank in senders else rank ^ 2
            ends = {"comm_src": sender, "comm_dst": sender ^ 2, "comm_size": GB, "comm_tag": 1}
            return [foreign_node(1, SEND if rank in senders else RECV, us=0, **ends)]

        return timed(tmp_path / folder, *map(node, range(4)))

    tree = {"gpus_per_leaf": 2, "oversubscription": 4}  # the uplink has 5 GB/s
    assert step(job_of("same", (0, 1)), **tree) == pytest.approx(400_000, 1e-3)
    assert step(job_of("opposite", (0, 3)), **tree) == pytest.approx(200_000, 1e-3)


def test_ranks_that_were_not_traced_load_the_uplinks_too(tmp_path):
    trace = Trace(tmp_path, world=4, groups={"1": [0, 2]})
    trace.collective("_allgather_base", 0, 10, round(ONE_GB_US), input_tensor(GB // 4), group="1")
    job = loaded(trace, cluster=Cluster(2, None, None))
    flat = {"gpus_per_node": 2, "inter_node_bandwidth": 10, "intra_node_bandwidth": 3000}
    assert step(job, gpus_per_leaf=2, oversubscription=2, **flat) == pytest.approx(2 * step(job, **flat), 5e-3)
    assert [(pair.source, pair.destination) for pair in job.traffic().pairs] == [(0, 2), (1, 3), (2, 0), (3, 1)]


def test_hashing_gives_a_mean_and_a_range_and_the_same_on_every_run(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    result = job.replay(WhatIf(gpus_per_leaf=2, routing="ecmp"))
    hashing = next(doubt for doubt in result.doubts if doubt.cause == "hashing")
    # Each way has four connections on two links. The fuller link of either way has 2, 3 or 4 in 9, 40 and 15 of 64.
    assert (hashing.low_us, hashing.high_us) == pytest.approx((1.5 * ONE_GB_US, 3 * ONE_GB_US), 1e-3)
    assert result.step_us == pytest.approx(1.5 * ONE_GB_US * (9 + 40 * 1.5 + 15 * 2) / 64, 0.05)
    again = chakra_json("replay", tmp_path / "job", "--gpus-per-leaf", 2, "--routing", "ecmp")
    assert again["step_us"] == result.step_us


def test_a_written_prediction_keeps_its_switches_and_can_lose_them(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    written = saved(job.replay(WhatIf(gpus_per_leaf=2, oversubscription=4)), tmp_path)
    assert step(written) == pytest.approx(6 * ONE_GB_US, 1e-3)
    assert step(written, inter_node_bandwidth=20) == pytest.approx(3 * ONE_GB_US, 1e-3)
    assert step(written, rails=True) == pytest.approx(1.5 * ONE_GB_US, 1e-3)
    assert "limit is the leaves' uplinks" in written.report().verdict.text


def test_a_sweep_tries_each_setting_and_names_the_level_that_limits(tmp_path):
    ring_of_two_nodes(tmp_path)
    flags = "--gpus-per-leaf", 2, "--oversubscription", "1,4:1", "--rails", "no,yes", "--link-speed", "card0=1,0.5"
    points = chakra_json("sweep", tmp_path / "job", *flags, "-o", tmp_path / "page.html")["points"]
    assert [point["step_us"] / 1.5 / ONE_GB_US for point in points] == pytest.approx([1, 2, 1, 2, 4, 4, 1, 2], 1e-3)
    assert [point["network_limit"] for point in points] == ["cards"] * 4 + ["leaves"] * 2 + ["cards"] * 2
    assert "leaves&#39; uplinks (100%)" in (tmp_path / "page.html").read_text()


def test_latency_is_named_where_it_limits_and_its_flag_moves_it(tmp_path):
    job = timed(tmp_path, *[[collective(1, 64, kind=ALL_TO_ALL)]] * 16)
    slow, quick = job.sweep(inter_node_latency=[100, 50]).points
    assert (slow.network_limit, slow.step_us - quick.step_us) == ("latency", pytest.approx(50 * (1 + 14 * 2 / 5), 1e-3))


def test_settings_that_are_guessed_or_do_nothing_are_told(tmp_path):
    notes = ring_of_two_nodes(tmp_path).replay(WhatIf(oversubscription=4)).notes
    assert {"gpus_per_leaf", "no_effect"} <= keys(notes)


@pytest.mark.parametrize(
    ("changes", "is_told"),
    [
        ({"inter_node_bandwidth": 5}, True),
        ({"inter_node_latency": 0}, True),
        ({"link_speed": "card0=0.5"}, True),
        ({"link_speed": "nvlink0=0.5"}, False),
        ({"intra_node_bandwidth": 5}, False),
        ({"inter_node_bandwidth": 5, "gpus_per_node": 1}, False),
    ],
)
def test_the_network_between_nodes_does_nothing_for_a_job_within_one(tmp_path, changes, is_told):
    job = timed(tmp_path, *[[collective(1, GB)]] * 2)
    assert ("no_effect" in keys(job.replay(WhatIf(**changes)).notes)) == is_told


def pairs_in(*args):
    rows = csv.DictReader(io.StringIO(invoke(main, "traffic", *args).stdout))
    return {(int(row["source"]), int(row["destination"])): int(row["bytes"]) for row in rows}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (ALL_REDUCE, {(0, 1): 1200, (1, 2): 1200, (2, 0): 1200}),
        (ALL_GATHER, {(0, 1): 1800, (1, 2): 1800, (2, 0): 1800}),
        (REDUCE_SCATTER, {(0, 1): 600, (1, 2): 600, (2, 0): 600}),
        (BROADCAST, {(0, 1): 900, (1, 2): 900}),
        (ALL_TO_ALL, {(one, other): 300 for one in range(3) for other in range(3) if one != other}),
    ],
)
def test_traffic_within_a_node_goes_round_one_ring(tmp_path, kind, expected):
    node = foreign_node(1, COLLECTIVE, comm_type=kind, comm_size=900)
    assert pairs_in(foreign_job(tmp_path / "job", *[[node]] * 3)) == expected


def test_traffic_between_nodes_has_a_ring_through_each_card(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    rings = [(0, 1), (1, 2), (2, 3), (3, 0), (1, 0), (0, 3), (3, 2), (2, 1)]
    assert pairs_in(tmp_path / "job") == dict.fromkeys(rings, 1.5 * GB)
    traffic = job.traffic(Cluster(None, None, None, gpus_per_leaf=2, oversubscription=4), output=tmp_path / "page.html")
    node, cards, leaves = traffic.jobs[0].levels
    assert [level.bytes for level in (node, cards, leaves)] == [6 * GB] * 3
    assert (leaves.bandwidth_gbs, cards.bandwidth_gbs) == (10, 40)
    assert (max(leaves.load), max(cards.load)) == pytest.approx((0.95, 0.95 / 4), 2e-3)
    assert (tmp_path / "page.html").read_text().count("<rect") == 8


def test_traffic_has_each_ranks_own_splits_of_an_all_to_all(tmp_path):
    traces = [Trace(tmp_path, rank, groups={"0": [0, 1]}) for rank in range(2)]
    for trace, splits in zip(traces, (((10, 30), (10, 20)), ((20, 5), (30, 5))), strict=True):
        trace.collective("all_to_allv", 0, 10, 50, input_tensor(sum(splits[0])), local=trace.rank, splits=splits)
    pairs = loaded(*traces).traffic().pairs
    assert [(pair.source, pair.destination, pair.bytes) for pair in pairs] == [(0, 1, 120), (1, 0, 80)]


INTERLEAVED = {"gpus_per_leaf": 4, "oversubscription": 2, "placement": "scattered-nodes"}


def test_merged_jobs_slow_each_other_only_where_they_share_uplinks(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    merged = merge(job, job)
    together = merged.replay(WhatIf(**INTERLEAVED))
    assert [(job.first_rank, job.ranks) for job in together.jobs] == [(0, 4), (4, 4)]
    assert [job.alone_step_us for job in together.jobs] == pytest.approx([1.5 * ONE_GB_US] * 2, 1e-3)
    assert [job.slowdown for job in together.jobs] == pytest.approx([2, 2], 5e-3)
    assert [job.slowdown for job in merged.replay(WhatIf(gpus_per_leaf=4, oversubscription=4)).jobs] == [1, 1]
    assert "no_shared_links" in keys(merged.replay().notes)
    assert [job.slowdown for job in saved(together, tmp_path).replay().jobs] == pytest.approx([2, 2], 5e-3)


def test_a_job_with_a_short_step_is_in_the_way_all_through_a_long_one(tmp_path):
    long = ring_of_two_nodes(tmp_path / "long")
    short = ring_of_two_nodes(tmp_path / "short", 4 * GB // 10)
    jobs = merge(long, short).replay(WhatIf(**INTERLEAVED)).jobs
    assert [job.slowdown for job in jobs] == pytest.approx([2, 2], 0.01)
    assert jobs[0].slowdown_by == {"job (2)": jobs[0].slowdown}


def test_jobs_that_could_take_turns_have_a_range_down_to_no_slowdown(tmp_path):
    nodes = [foreign_node(1, us=round(4.5 * ONE_GB_US)), collective(2, 4 * GB, kind=REDUCE_SCATTER, after=[1])]
    job = timed(tmp_path, *[nodes] * 4)
    first = merge(job, job).replay(WhatIf(**INTERLEAVED)).jobs[0]
    assert first.slowdown_range == pytest.approx([1, 7.5 / 6], 5e-3)
    assert first.step_range_us[0] <= first.alone_step_us


def test_merged_graphs_keep_their_jobs_apart_and_run_in_astra_sim(sample, tmp_path):
    ring_of_two_nodes(tmp_path)
    listed = chakra_json("merge", tmp_path / "job", sample, "-o", tmp_path / "both", "--gpus-per-node", 8)["jobs"]
    assert [(job["first_rank"], job["ranks"]) for job in listed] == [(0, 4), (4, 8)]
    assert check_job(tmp_path / "both").ok
    both = load(tmp_path / "both")
    assert all(max(ranks) < 4 or min(ranks) >= 4 for ranks in both._graphs.groups.values())
    assert both._graphs.infos[0].machine.planned.placement == "0-3,8-15"  # each job starts on a new node
    assert all((pair.source < 4) == (pair.destination < 4) for pair in both.traffic().pairs)
    assert [job.ranks for job in merge(both, sample).replay().jobs] == [4, 8, 8]
    with pytest.raises(ChakraError, match="several merged jobs"):
        both.report()


def test_merged_jobs_replay_as_they_did_alone(sample, tmp_path):
    other = generated(tmp_path, Job(tensor=1, data=2, stages=(3,), microbatches=2))
    merge(other, sample).save(tmp_path / "both")
    jobs = load(tmp_path / "both").replay().jobs
    assert [job.step_us for job in jobs] == [step(load(other)), step(load(sample))]


PLAN = {"gpu": "h100-sxm", "batch": 64, "sequence": 2048, "layers": 4, "microbatch": 1, "recompute": "none", "cp": 1}


def test_a_plan_compares_ranks_and_networks_each_at_its_price(tmp_path):
    networks = {"gpus_per_leaf": 8, "oversubscription": [1, 8], "network_price": [0.5, 0.1]}
    settings = PLAN | networks | {"tp": 1, "pp": 1, "tokens": "1B", "price": 2, "page": tmp_path / "page.html"}
    plan = plan_figures("llama3-8b", ranks=[16, 32, 48], **settings)
    by_offer = {(layout.ranks, layout.price): layout for layout in plan.layouts}
    assert by_offer.keys() == {(16, 2.5), (16, 2.1), (32, 2.5), (32, 2.1)}
    assert "ranks_impossible" in keys(plan.notes)
    thin = by_offer[32, 2.1]
    assert thin.network == "leaves oversubscribed 8:1"
    assert thin.step_us > by_offer[32, 2.5].step_us
    assert thin.cost == pytest.approx(1e9 / (64 * 2048) * thin.step_us / 3600e6 * 32 * 2.1)
    assert "Cost against days" in (tmp_path / "page.html").read_text()
    with pytest.raises(ChakraError, match=r"in this order: leaves oversubscribed 1:1; leaves oversubscribed 8:1"):
        plan_figures("llama3-8b", ranks=16, **settings | {"network_price": [1, 2, 3]})


@pytest.mark.parametrize("routing", ["adaptive", "ecmp"])
def test_a_plan_on_switches_agrees_with_its_graphs_and_with_a_what_if(tmp_path, routing):
    tree = {"gpus_per_leaf": 8, "oversubscription": 4, "routing": routing}
    settings = PLAN | {"ranks": 32, "tp": 2, "pp": 2, "virtual_stages": 1, "inter_node_bandwidth": 25}
    flat = plan_figures("llama3-8b", output=tmp_path / "flat", **settings).layouts[0].step_us
    planned = plan_figures("llama3-8b", output=tmp_path / "tree", **settings, **tree).layouts[0].step_us
    assert planned > 1.2 * flat
    assert step(load(tmp_path / "tree")) == pytest.approx(planned, 0.02)
    assert step(load(tmp_path / "flat"), **tree) == pytest.approx(planned, 0.02)


def test_the_search_on_slow_switches_finds_the_layout_that_timing_all_finds():
    settings = PLAN | {"ranks": 32, "layers": 8, "microbatch": [1, 2], "gpus_per_leaf": 8, "oversubscription": 8}
    searched = plan_figures("llama3-8b", **settings | {"sequence": 512, "batch": 32})
    assert searched.not_replayed["too_slow"]
    everything = plan_figures("llama3-8b", **settings | {"sequence": 512, "batch": 32}, replay_all=True)
    assert searched.layouts[0].step_us == everything.layouts[0].step_us


def test_a_level_that_adds_nothing_to_the_step_is_not_named(tmp_path):
    hidden = [collective(1, GB // 100, kind=ALL_REDUCE), foreign_node(2, us=50_000)]
    job = timed(tmp_path, *[hidden] * 4)
    assert job.replay(WhatIf(inter_node_bandwidth=1)).network_levels_us == {}
    slow = job.replay(WhatIf(inter_node_bandwidth=0.01))
    assert slow.network_levels_us["cards"] == pytest.approx(slow.step_us - 50_000, 1e-3)


def test_a_cluster_changes_only_what_it_names(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    assert step(job, cluster=Cluster(gpus_per_leaf=2, oversubscription=2)) == pytest.approx(3 * ONE_GB_US, 1e-3)


def test_a_ratio_that_reads_both_ways_is_refused():
    with pytest.raises(ChakraError, match="write 4:1"):
        WhatIf(oversubscription="1:4")


def test_jobs_of_different_clusters_need_the_common_one(tmp_path):
    job = ring_of_two_nodes(tmp_path)
    slower = job.replay(WhatIf(inter_node_bandwidth=1)).job
    with pytest.raises(ChakraError, match=r"10 GB/s between nodes and .* 1 GB/s"):
        merge(job, slower)
    jobs = merge(slower, job, cluster=Cluster(inter_node_bandwidth=5)).replay().jobs
    assert [job.alone_step_us for job in jobs] == pytest.approx([3 * ONE_GB_US] * 2, 1e-3)


def test_switches_given_to_convert_are_the_default_of_a_prediction(sample, tmp_path):
    cluster = Cluster(gpus_per_node=2, inter_node_bandwidth=2, gpus_per_leaf=4, oversubscription=2)
    convert_job(SAMPLES / "synthetic-gpu", tmp_path / "job", cluster=cluster, jobs=1)
    job = load(tmp_path / "job")
    assert step(job) == step(load(sample))
    assert step(job, oversubscription=4) == step(load(sample), cluster=cluster, oversubscription=4)
    assert job.traffic().jobs[0].levels == load(sample).traffic(cluster).jobs[0].levels
    assert max(max(level.load) for level in job.traffic().jobs[0].levels) <= 1


@pytest.mark.parametrize(("model", "inner"), [("llama3-8b", {"cp": 2}), ("mixtral-8x7b", {"ep": 4})])
def test_scaling_keeps_context_and_expert_groups_in_their_replica(tmp_path, model, inner):
    layout = {"tp": 1, "pp": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"} | inner
    job = {"gpu": "h100-sxm", "sequence": 4096, "layers": 1, "gpus_per_node": 4} | layout
    (size,) = inner.values()
    plan(model, ranks=size, batch=size // layout["cp"], output=tmp_path / "one", **job)
    with pytest.raises(ChakraError, match="one replica"):
        load(tmp_path / "one").scale(4 * size)
    plan(model, ranks=2 * size, batch=2 * size // layout["cp"], output=tmp_path / "two", **job)
    load(tmp_path / "two").scale(4 * size).save(tmp_path / "four")
    ranks_by_kind = load(tmp_path / "four").collectives().groupby("kind").ranks.max()
    assert (ranks_by_kind["all_to_all"], ranks_by_kind["reduce_scatter"]) == (size, 4 * size)


def test_merged_jobs_of_different_gpus_keep_their_own_links(tmp_path):
    ranks = [[collective(1, GB, kind=ALL_REDUCE)]] * 2
    untimed = load(foreign_job(tmp_path / "untimed", *ranks))
    slow, fast = (untimed.timed(gpu, Cluster(gpus_per_node=2, gpus_per_leaf=2)) for gpu in ("l40s", "h100-sxm"))
    files = []
    for name, jobs in (("a", (slow, fast)), ("b", (fast, slow))):
        notes = keys(merge(*jobs).save(tmp_path / name).notes)
        assert "ns3_files" in notes and not (tmp_path / f"{name}.ns3").exists()
        files.append(notes & {"slow_link_overfelt", "slow_link_unfelt"})
    assert files[0] == files[1] != set()  # one network file cannot hold both, and that is said in either order
