"""chakra check"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from chakra_tools.cli.common import Command, groups_option, json_option
from chakra_tools.cli.terminal import say, say_json

if TYPE_CHECKING:
    from chakra_tools.model.finding import Finding

_MOST_ALIKE = 10


def finding_lines(label: str, findings: list[Finding]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for finding in findings:
        seen[finding.code] += 1
        if seen[finding.code] <= _MOST_ALIKE:
            yield f"{label}: {finding}"
    for code, count in seen.items():
        if count > _MOST_ALIKE:
            yield f"{label}: {count - _MOST_ALIKE:,} more of the kind {code}; --json lists them all"


@click.command("check", cls=Command)
@click.argument("prefix")
@groups_option
@click.option("--network", metavar="FILE", help="ASTRA-sim's network file.  [default: PREFIX.network.yml]")
@json_option
def command(prefix: str, groups: str | None, network: str | None, as_json: bool) -> None:
    """Find what would make ASTRA-sim abort, hang or skip. Exits 1 on a fault."""
    from chakra_tools.storage.check_and_repair import check_job

    result = check_job(prefix, groups=groups, network=network)
    if as_json:
        say_json(result)
    else:
        verdict = "no faults" if result.ok else f"{len(result.faults):,} faults; `chakra repair` mends what it can"
        lines = [*finding_lines("warning", result.warnings), *finding_lines("fault", result.faults)]
        say("\n".join([*lines, f"{result.ranks:,} ranks, {verdict}"]))
    sys.exit(0 if result.ok else 1)
