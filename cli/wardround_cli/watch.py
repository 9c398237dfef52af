"""Follows a round with progress bars."""

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from wardround_cli.api import Api, Unreachable
from wardround_cli.connection import route
from wardround_cli.terminal import note, plain

_POLL_S = 0.3
_RESTART_PATIENCE_S = 60


def watch_round(api: Api, study: str, number: int) -> dict[str, Any]:
    """Returns the round once it has ended, in whichever state. Outlasts a restart of the coordinator."""
    path = route("studies", study, "rounds", number)
    round_ = api.get(path)
    with _Bars(number) as bars:
        while round_["state"] in ("queued", "running"):
            bars.show(round_)
            time.sleep(_POLL_S)
            round_ = _get_patiently(api, path)
    return round_


def _get_patiently(api: Api, path: str) -> dict[str, Any]:
    deadline = time.monotonic() + _RESTART_PATIENCE_S
    while True:
        try:
            return api.get(path)
        except Unreachable:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


class _Bars(Progress):
    """One bar for each domain. Where there is no terminal, one line for each new activity."""

    def __init__(self, number: int) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        super().__init__(
            *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        self._title = f"Round {number}"
        self._whole = self.add_task(self._title, total=None)
        self._bars: dict[str, tuple[TaskID, str]] = {}

    def show(self, round_: dict[str, Any]) -> None:
        self.update(self._whole, description=f"{self._title}: {plain(round_['state'])}")
        for item in round_["progress"]:
            bar = self._bar(item["domain"], plain(f"{item['domain']}: {item['activity']}"))
            self.update(bar, completed=item["done"], total=item["total"] or None)

    def _bar(self, domain: str, text: str) -> TaskID:
        bar, shown = self._bars.get(domain, (None, ""))
        if bar is not None and shown == text:
            return bar
        if bar is not None:
            self.remove_task(bar)
        if self.disable:
            note(f"{self._title}, {text}")
        self._bars[domain] = self.add_task(f"  {text}", total=None), text
        return self._bars[domain][0]
