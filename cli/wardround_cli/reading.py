"""What a user sees while a labelled folder is read, and afterwards."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from wardround_cli.terminal import note, plain
from wardround_client.dataset.records import Problem

_PROBLEMS_SHOWN = 5


@contextmanager
def reading_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields the `on_progress` of `open_domain`. Where there is no terminal, it prints one line."""
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    if is_piped := not sys.stderr.isatty():
        note(f"{title}.")
    with Progress(
        *columns,
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=is_piped,
    ) as progress:
        bar = progress.add_task(plain(title), total=None)
        yield lambda done, total: progress.update(bar, completed=done, total=total)


def note_problems(problems: Sequence[Problem]) -> None:
    for problem in problems[:_PROBLEMS_SHOWN]:
        note(f"  {problem.located} {problem.remedy}")
    if len(problems) > _PROBLEMS_SHOWN:
        note(f"  `wardround site check` lists all {len(problems):,} problems.")
