"""Progress bars, one for each domain. Where there is no terminal, one line for each new activity."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from wardround_cli.terminal import note, plain


class Bars(Progress):
    def __init__(self, title: str) -> None:
        console = Console(stderr=True)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        super().__init__(
            *columns,
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=3,
        )
        self._title = title
        self._whole = self.add_task(title, total=None)
        self._bars: dict[str, tuple[TaskID, str]] = {}

    def retitle(self, title: str) -> None:
        self._title = title
        self.update(self._whole, description=plain(title))

    def advance_domain(self, domain: str, activity: str, done: int, total: int) -> None:
        text = plain(f"{domain}: {activity}")
        bar, shown = self._bars.get(domain, (None, ""))
        if bar is None or shown != text:
            if bar is not None:
                self.remove_task(bar)
            if self.disable:
                note(f"{self._title}, {text}")
            bar = self.add_task(f"  {text}", total=None)
            self._bars[domain] = bar, text
        self.update(bar, completed=done, total=total or None)
