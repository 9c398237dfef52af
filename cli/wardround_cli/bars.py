"""Progress bars, one for each domain. Where there is no terminal, one line for each new activity."""

from collections.abc import Collection

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from wardround_cli.terminal import note, plain


class Bars(Progress):
    def __init__(self, title: str) -> None:
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}", markup=False),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=3,
        )
        self._title = title
        self._whole = self.add_task(title, total=None, count="")
        self._bars: dict[str, tuple[TaskID, str]] = {}

    def retitle(self, title: str) -> None:
        self._title = title
        self.update(self._whole, description=plain(title))

    def advance_domain(self, domain: str, activity: str, done: int, total: int) -> None:
        text = plain(f"{domain}: {activity}")
        bar, shown = self._bars.get(domain, (None, ""))
        # A bar that has had a total cannot lose it again.
        has_lost_total = bar is not None and not total and self._tasks[bar].total is not None
        if bar is None or shown != text or has_lost_total:
            if bar is not None:
                self.remove_task(bar)
            if self.disable and shown != text:
                note(f"{self._title}, {text}")
            bar = self.add_task(f"  {text}", total=None, count="")
            self._bars[domain] = bar, text
        self.update(bar, completed=done, total=total or None, count=f"{done}/{total}" if total else "")

    def keep_only(self, domains: Collection[str]) -> None:
        for domain in self._bars.keys() - domains:
            bar, _ = self._bars.pop(domain)
            self.remove_task(bar)
