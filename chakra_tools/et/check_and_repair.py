"""Check or repair a job on disk."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from chakra_tools.et.astra.checking import CheckResult, SettingsFiles, check_files, check_graphs
from chakra_tools.et.astra.ns3.files import ns3_folder
from chakra_tools.et.astra.starter_files import network_path, system_path
from chakra_tools.et.job_files import find_graphs, groups_file_of, groups_of, groups_path
from chakra_tools.et.loading import load_graphs
from chakra_tools.files import PathLike
from chakra_tools.job.defects import Finding
from chakra_tools.job.ranks.view import refuse_mixed_ranks
from chakra_tools.job.tables_builder import tables_of
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Notes
from chakra_tools.progress import tracked

if TYPE_CHECKING:
    from chakra_tools.et.astra.repair import RepairResult


def check_job(
    prefix: PathLike,
    *,
    groups: PathLike | None = None,
    network: PathLike | None = None,
    system: PathLike | None = None,
    ns3: PathLike | None = None,
) -> CheckResult:
    """Find what would make ASTRA-sim abort, hang or skip work. Return `ok`, the `faults` and the `warnings`.

    Args:
        prefix: The graphs PREFIX.<rank>.et, from any tool.
        groups: A groups file to use in place of PREFIX.groups.json.
        network: ASTRA-sim's network file. The default is PREFIX.network.yml, if that exists.
        system: The system file that goes with it. The default is PREFIX.system.json, if that exists.
        ns3: A folder with ns-3's config.txt, logical.json and system.json. The default is PREFIX.ns3, if that exists.
    """
    if network is None and network_path(prefix).exists():
        network = network_path(prefix)
    if system is None and system_path(prefix).exists():
        system = system_path(prefix)
    if ns3 is None and ns3_folder(prefix).is_dir():
        ns3 = ns3_folder(prefix)
    return check_with(prefix, groups, network, system, None if ns3 is None else Path(ns3))


def check_with(
    prefix: PathLike,
    groups: PathLike | None,
    network: PathLike | None = None,
    system: PathLike | None = None,
    ns3: Path | None = None,
) -> CheckResult:
    """Check a job with just these files of settings."""
    unreadable: list[Finding] = []
    with collector_paused():
        graphs = load_graphs(prefix, groups, unreadable)
        groups_file = Path(groups or groups_file_of(prefix) or groups_path(prefix))
        return check_files(graphs, unreadable, SettingsFiles(groups_file, network, system, ns3))


def repair_job(
    prefix: PathLike, output: PathLike, *, groups: PathLike | None = None, accept_edits: bool = False
) -> RepairResult:
    """Write mended copies of a job's graphs, and a groups file. Return the `changes` and the `faults` left.

    Args:
        prefix: The graphs PREFIX.<rank>.et, from any tool. They are never changed.
        output: The prefix of the copies.
        groups: A groups file to use in place of PREFIX.groups.json.
        accept_edits: Accept graphs whose checksum is wrong, as after editing them by hand.
    """
    from chakra_tools.et.astra.repair import RepairResult, repair_graphs, view_of_files
    from chakra_tools.et.reader import read_graph
    from chakra_tools.et.saving import write_node_lists

    paths = find_graphs(prefix)
    notes = Notes()
    with collector_paused():
        files = {rank: read_graph(paths[rank], accept_edits=accept_edits) for rank in tracked(paths, "Reading graphs")}
        refuse_mixed_ranks(view_of_files(files), str(prefix))
        changes, listed = repair_graphs(files, groups_of(prefix, groups), notes)
        write_node_lists(
            files, listed, output, [*paths.values(), groups or groups_file_of(prefix) or groups_path(prefix)]
        )
        faults = check_graphs(tables_of(files, listed)).faults
    return RepairResult(not faults, changes, faults, list(notes))
