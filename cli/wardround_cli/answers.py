"""Shows a run of `wardround predict`: its bar, its answers, its summary and its exit status."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from wardround.cases.sources import CaseFiles
from wardround.errors import InputError
from wardround.prediction.batch import Batch
from wardround.prediction.result import Result
from wardround.prediction.table import ResultTable
from wardround.protocol.results import Prediction
from wardround.reports.wording import UNFAMILIAR, flag_in_words, percent
from wardround_cli.terminal import note, print_json, say

GRACE_S = 5.0
_CLASSES_SHOWN = 3


def show_batch(batch: Batch, cases: Sequence[CaseFiles], table: ResultTable | None, as_json: bool) -> int:
    """Returns the exit status."""
    todo = table.start(cases) if table else cases
    results = []
    with _progress(len(todo)) as progress, _stoppable(batch) as signals, closing(batch.results(todo)) as arriving:
        for result in progress.track(arriving, len(todo)):
            results.append(result)
            if table:
                table.add(result)
            if not (table or as_json):
                _print_answer(result)
            if not as_json:
                _print_failure(result)
    if as_json:
        print_json([result.as_json() for result in results])
    if table or batch.stopped or (len(cases) > 1 and not as_json):
        _summarise(results, len(cases) - len(todo), batch.stopped, table)
    return 128 + signals[-1] if signals else _status(results)


@contextmanager
def _stoppable(batch: Batch) -> Iterator[list[int]]:
    """The signals that came. Ctrl-C cuts no row short: the cases under way get a few seconds, or until a second one."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        batch.stop("The run was interrupted.", 0 if received else GRACE_S)
        received.append(number)

    # One that is ignored, as under nohup, stays so.
    numbers = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    before = {each: signal.signal(each, interrupt) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _print_answer(result: Result) -> None:
    prediction = result.prediction
    if not prediction:
        return
    model = f"{prediction.study} version {prediction.model_version}"
    if prediction.label is None:
        say(f"{result.path}: {UNFAMILIAR} ({model})")
    else:
        shown = prediction.classes[: max(_CLASSES_SHOWN, len(prediction.label_set))]
        likeliest = ", ".join(f"{score.label} {percent(score.probability)}" for score in shown)
        say(f"{result.path}: {prediction.label} ({likeliest}; {model})")
        say(f"  Label set: {_label_set(prediction)}")
    for flag in prediction.flags:
        say(f"  {flag_in_words(flag)}")
    stored = [result.stored_uid] if result.stored_uid else []
    details = {"Warning": prediction.warnings, "Note": prediction.notes, "Saved": result.files, "Stored": stored}
    for heading, lines in details.items():
        for line in lines:
            say(f"  {heading}: {line}")


def _print_failure(result: Result) -> None:
    if result.error and result.status != "not_tried":
        note(f"{result.path}: {'not all was saved' if result.prediction else 'no answer'}. {result.error}")


def _label_set(prediction: Prediction) -> str:
    return ", ".join(
        f"{score.label} ({score.patients:,} patients at {score.sites} site{'s' * (score.sites != 1)})"
        for score in prediction.classes
        if score.label in prediction.label_set
    )


def _progress(total: int) -> Progress:
    console = Console(stderr=True, soft_wrap=True)
    columns = "Classifying", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    is_shown = console.is_terminal and total > 1
    # Answers that go to a file or a pipe must not be drawn above the bar instead.
    return Progress(
        *columns, console=console, transient=True, disable=not is_shown, redirect_stdout=sys.stdout.isatty()
    )


def _summarise(results: Sequence[Result], earlier: int, stopped: str | None, table: ResultTable | None) -> None:
    counts = Counter({"answered earlier": earlier}) + Counter(result.status.replace("_", " ") for result in results)
    counts += Counter("of them not wholly saved" for result in results if result.prediction and result.error)
    if stopped:
        note(stopped + " To go on, repeat the command with --resume." * bool(table))
    figures = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    note(f"{earlier + len(results):,} case(s): {figures}." + (f" They are in {table.path}" if table else ""))


def _status(results: Sequence[Result]) -> int:
    errors = [result.error for result in results if result.error]
    return max((2 if isinstance(error, InputError) else 1 for error in errors), default=0)
