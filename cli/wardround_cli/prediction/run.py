"""One run of the command, from its cases to its exit status."""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from wardround.errors import InputError, WardroundError
from wardround_cli.prediction.batch import Batch
from wardround_cli.prediction.classifiers import Classifier
from wardround_cli.prediction.outputs import Outputs, writing
from wardround_cli.prediction.pacs import Pacs
from wardround_cli.prediction.results import Result, print_answer, print_failure
from wardround_cli.prediction.sources import Case, Remote, Selection, Source
from wardround_cli.prediction.table import Table
from wardround_cli.terminal import note, print_json

# A volume may take a gigabyte while it is read.
_JOBS = {"image": 8, "volume": 2}


@dataclass(frozen=True)
class Run:
    classifier: Classifier
    pacs: Pacs | None
    outputs: Outputs

    def classify(self, cases: Sequence[Case], jobs: int | None, table: Table | None, as_json: bool) -> int:
        """Returns the exit status."""
        self.outputs.make_folders()
        todo, results = table.start(cases) if table else cases, []
        with _scratch() as scratch, _progress(len(todo)) as progress:
            batch = Batch(partial(self._result, scratch), jobs or _JOBS[self.classifier.study.kind])
            with batch.stoppable(), closing(batch.results(todo)) as arriving:
                for result in progress.track(arriving, len(todo)):
                    results.append(result)
                    if table:
                        table.add(result)
                    if not (table or as_json):
                        print_answer(result)
                    if not as_json:
                        print_failure(result)
        if as_json:
            print_json([result.as_json() for result in results])
        if table or batch.stopped or (len(cases) > 1 and not as_json):
            _summarise(results, len(cases) - len(todo), batch.stopped, table)
        return 128 + batch.signal if batch.signal else _status(results)

    def _result(self, scratch: Path, case: Case) -> Result:
        result = Result(case, error=case.refusal)
        if case.refusal:
            return result
        try:
            with writing(scratch), tempfile.TemporaryDirectory(dir=scratch) as own:
                sources = {name: self._local(source, Path(own, name)) for name, source in case.sources.items()}
                prediction = self.classifier.predict(sources, case.mask, bool(self.outputs.heat_maps))
                # Every result is kept to the end, and its pictures need not be.
                result.prediction = prediction.model_copy(update={"heat_map": None})
                self.outputs.save(result, prediction, self.classifier, sources)
        except WardroundError as error:
            # A copy, since the traceback holds the case's pixels.
            result.error = type(error)(error.code, error.cause, error.remedy)
        except Exception as error:  # One odd file among a thousand must not cost the others their rows.
            cause = f"wardround hit an unexpected error: {type(error).__name__}: {str(error)[:200]}."
            result.error = WardroundError("internal_error", cause, "Report it, with the kind of file.")
        return result

    def _local(self, source: Source, folder: Path) -> Path:
        if isinstance(source, Path):
            return source
        folder.mkdir()
        if isinstance(source, Selection):
            return source.linked_in(folder)
        assert self.pacs and isinstance(source, Remote)
        return self.pacs.fetch(source, folder)


@contextmanager
def _scratch() -> Iterator[Path]:
    """Only its owner can enter it."""
    with tempfile.TemporaryDirectory(prefix="wardround-") as private:
        (scratch := Path(private, "cases")).mkdir()
        try:
            yield scratch
        finally:
            # A fetch that was given up can then add no file while the rest are being deleted.
            scratch.rename(Path(private, "ended"))


def _progress(total: int) -> Progress:
    console = Console(stderr=True, soft_wrap=True)
    columns = "Classifying", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    is_shown = console.is_terminal and total > 1
    # Answers that go to a file or a pipe must not be drawn above the bar instead.
    return Progress(
        *columns, console=console, transient=True, disable=not is_shown, redirect_stdout=sys.stdout.isatty()
    )


def _summarise(results: Sequence[Result], earlier: int, stopped: str | None, table: Table | None) -> None:
    counts = Counter({"answered earlier": earlier}) + Counter(result.status.replace("_", " ") for result in results)
    counts += Counter("of them not wholly saved" for result in results if result.prediction and result.error)
    if stopped:
        note(stopped + " To go on, repeat the command with --resume." * bool(table))
    figures = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    note(f"{earlier + len(results):,} case(s): {figures}." + (f" They are in {table.path}" if table else ""))


def _status(results: Sequence[Result]) -> int:
    errors = [result.error for result in results if result.error]
    return max((2 if isinstance(error, InputError) else 1 for error in errors), default=0)
