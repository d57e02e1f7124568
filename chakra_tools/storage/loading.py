"""Read a job: from its column file where that is fresh, and else from its graphs, which are the truth."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.column_file import ColumnWriter, open_columns
from chakra_tools.formats.job_files import file_state, find_graphs, groups_of
from chakra_tools.model.finding import Finding
from chakra_tools.model.job import Graphs, Job, Source
from chakra_tools.model.rank_columns import Columns, columns_of_any
from chakra_tools.model.tables_builder import TablesBuilder
from chakra_tools.progress import tracked
from chakra_tools.ranks.assembly import assemble
from chakra_tools.ranks.same_run import refuse_mixed_ranks
from chakra_tools.ranks.view import view_of


def load_job(prefix: PathLike, groups: PathLike | None = None) -> Job:
    graphs = load_graphs(prefix, groups)
    if graphs.defects:
        raise ChakraError(f"{prefix} cannot be replayed: {graphs.defects[0]}.", "Mend it with `chakra repair`.")
    return assemble(graphs)


def load_graphs(
    prefix: PathLike,
    groups: PathLike | None = None,
    unreadable: list[Finding] | None = None,
    only: Collection[int] | None = None,
) -> Graphs:
    """With `unreadable`, a file that cannot be read goes there instead of being an error."""
    sources = {rank: Source(path.absolute(), file_state(path)) for rank, path in find_graphs(prefix).items()}
    sources = {rank: source for rank, source in sources.items() if only is None or rank in only}
    listed = groups_of(prefix, groups)
    builder = _from_column_file(prefix, sources)
    if builder is None:
        builder = TablesBuilder()
        with ColumnWriter(prefix) as cache:
            for rank, columns in _freshest(prefix, sources, unreadable):
                builder.add(rank, columns, sources[rank])
                cache.add(rank, columns)
            cache.finish(lambda rank: sources[rank].state)
    graphs = builder.build(listed)
    refuse_mixed_ranks(view_of(graphs), str(prefix))
    return graphs


def _from_column_file(prefix: PathLike, sources: dict[int, Source]) -> TablesBuilder | None:
    builder = TablesBuilder()
    with open_columns(prefix) as cached:
        for rank in tracked(sources, "Loading"):
            columns = cached.get(rank, sources[rank].state)
            if columns is None:
                return None
            builder.add(rank, columns, sources[rank])
    return builder


def _freshest(
    prefix: PathLike, sources: dict[int, Source], unreadable: list[Finding] | None
) -> Iterator[tuple[int, Columns]]:
    from chakra_tools.formats.reader import read_graph

    paths = find_graphs(prefix)
    with open_columns(prefix) as cached:
        for rank in tracked(sources, "Reading graphs"):
            try:
                yield rank, cached.get(rank, sources[rank].state) or columns_of_any(rank, read_graph(paths[rank]))
            except ChakraError as error:
                if unreadable is None:
                    raise
                unreadable.append(Finding("unreadable", str(error), rank))
