"""`flax-profiling list`."""

import argparse

from flax_profiling._cli.jobs import read_jobs
from flax_profiling._cli.output import print_json, say
from flax_profiling._job.sweep import Row, columns_of
from flax_profiling._job.table import columns, counted
from flax_profiling._storage.backends import open_store

_MAX_CONFIG_COLUMNS = 6


def run(options: argparse.Namespace) -> int:
    directories = options.usual_directories if options.directory is None else [options.directory]
    store, *others = map(open_store, directories)
    rows, _ = read_jobs(store, options, *others)
    if options.json:
        print_json(rows)
    else:
        _print(rows, options.sort)
    return 0


def _print(rows: list[Row], sort: str | None) -> None:
    every = columns_of(rows)
    settings = sorted((c for c in every if c.part == "config"), key=lambda c: c.key != sort)
    shown = [column for column in every if column not in settings[_MAX_CONFIG_COLUMNS:]]
    table = [[column.title for column in shown]]
    table += [[column.text(row) for column in shown] for row in rows]
    print(columns(table, "".join(">" if c.numeric else "<" for c in shown), indent=""))
    for row in rows:
        if "error" in row:
            say(f"{row['name']}: {row['error']}")
    if left_out := len(every) - len(shown):
        say(f"The config differs in {counted(left_out, 'more key')}; --json has all.")
    if any(row["goodput"] is None and "error" not in row for row in rows):
        say("A long job shows its goodput here if it has a GoodputCallback; `summary` always does.")
