"""Read a run's times by the names of its nodes. They are microseconds."""

import numpy as np
from helpers import loaded

from chakra_tools.job.replay.run import baseline_of


def run_of(*traces):
    return baseline_of(loaded(*traces)._job).run


def everyone(run):
    return np.ones(len(run.job.ranks), bool)


def rows_named(run, name):
    nodes = run.job.nodes
    return np.flatnonzero(nodes.names_where(name.__eq__)[nodes.name])


def work_of(run, name):
    return (run.timing.work[rows_named(run, name)] / 1000).tolist()


def ends_of(run, *names):
    end = run.schedule().end
    return [end.item(row) / 1000 for name in names for row in rows_named(run, name)]


def host_times(run):
    """Return the work of all host nodes on each rank."""
    nodes = run.job.nodes
    return [int(run.timing.work[rows][nodes.on_host[rows]].sum()) / 1000 for rows in nodes.by_rank]
