"""A job on disk: PREFIX.<rank>.et and PREFIX.groups.json."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from chakra_tools.errors import ChakraError
from chakra_tools.files import Batch, PathLike, refuse_overwrite, whole_files
from chakra_tools.graph.model import Groups, Job
from chakra_tools.graph.writer import dump_graph
from chakra_tools.text import rank_list


def graph_path(prefix: PathLike, rank: int) -> Path:
    return Path(f"{os.fspath(prefix)}.{rank}.et")


def groups_path(prefix: PathLike) -> Path:
    return Path(f"{os.fspath(prefix)}.groups.json")


def check_prefix(prefix: PathLike) -> None:
    if os.path.basename(prefix) in ("", ".", ".."):
        example = os.path.join(prefix, "job")
        raise ChakraError(f"The prefix {prefix} names a folder.", f"Add the start of a file name, such as {example}.")


def graphs_at(prefix: PathLike) -> dict[int, Path]:
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"\.(0|[1-9][0-9]{0,6})\.et(\.gz)?")
    try:
        names = sorted(os.listdir(folder or "."), reverse=True)  # a plain file wins over its packed twin
    except OSError:
        names = []
    return dict(sorted({int(m.group(1)): Path(folder, n) for n in names if (m := pattern.fullmatch(n))}.items()))


def find_graphs(prefix: PathLike) -> dict[int, Path]:
    paths = graphs_at(prefix)
    if not paths:
        stem = re.sub(r"\.\d+\.et(\.gz)?$", "", os.fspath(prefix))
        hint = f"Did you mean {stem}?" if stem != os.fspath(prefix) else "The prefix is the path before .<rank>.et."
        raise ChakraError(f"There is no {prefix}.<rank>.et.", hint)
    return paths


def job_files(prefix: PathLike, groups: PathLike | None) -> list[PathLike | None]:
    return [*graphs_at(prefix).values(), groups_path(prefix), groups]


def read_job(prefix: PathLike, details: bool = True) -> Job:
    from chakra_tools.graph.reader import read_graph

    return {rank: read_graph(path, details) for rank, path in find_graphs(prefix).items()}


def read_groups(path: PathLike) -> Groups:
    advice = 'It must look like {"1": [0, 1], "2": [2, 3]}.'
    try:
        groups = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ChakraError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise ChakraError(f"{path} is not JSON ({error}).", advice) from error
    if not isinstance(groups, dict):
        raise ChakraError(f"{path} is not a groups file.", advice)
    for name, ranks in groups.items():
        if not (isinstance(ranks, list) and all(type(r) is int and r >= 0 for r in ranks)) or len(set(ranks)) < len(
            ranks
        ):
            raise ChakraError(f"In {path}, group {name!r} is not a list of distinct ranks.", advice)
    return groups


def groups_of(prefix: PathLike, path: PathLike | None = None) -> Groups:
    if path is None and not groups_path(prefix).exists():
        return {}
    return read_groups(path or groups_path(prefix))


def add_groups_file(batch: Batch, prefix: PathLike, groups: Groups) -> None:
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(ranks)}" for name, ranks in groups.items())
    with batch.open(groups_path(prefix)) as stream:
        stream.write(f"{{\n{lines}\n}}\n".encode() if groups else b"{}\n")


def write_job(job: Job, groups: Groups, prefix: PathLike, source: PathLike | None = None) -> None:
    """All files appear together. Graphs at `source` are never replaced."""
    check_prefix(prefix)
    existing = graphs_at(prefix)
    inputs = {} if source is None else graphs_at(source)
    for rank, path in inputs.items():
        refuse_overwrite(graph_path(prefix, rank), [path])
    if strangers := existing.keys() - job.keys():
        raise ChakraError(
            f"{prefix} already has ranks {rank_list(strangers)}, which would be taken for part of this job.",
            "Remove those files, or choose another prefix.",
        )
    with whole_files() as batch:
        for rank, graph in job.items():
            with batch.open(graph_path(prefix, rank)) as stream:
                dump_graph(graph, stream)
        add_groups_file(batch, prefix, groups)
