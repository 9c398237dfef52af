"""Works on several cases at once, and gives every case a result, in order, even when it is stopped."""

import logging
import math
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

from wardround.cases.pacs import Pacs
from wardround.cases.search import cases_from_sheet, cases_in_folder
from wardround.cases.sources import CaseFiles
from wardround.errors import InputError, WardroundError
from wardround.imaging.series_rules import Picks
from wardround.prediction.classifiers import Classifier
from wardround.prediction.outputs import Outputs, writing
from wardround.prediction.result import NOT_TRIED, Result

MAX_FAILURES_IN_A_ROW = 5
_JOBS = {"image": 8, "volume": 2}
_POLL_S = 0.1

log = logging.getLogger(__name__)


def predict_many(classifier: Classifier, path: Path, picks: Picks, jobs: int | None) -> list[Result]:
    """A result for each case of a folder or a sheet. What was passed over is logged as a warning."""
    found = (cases_in_folder if path.is_dir() else cases_from_sheet)(classifier.study, path, picks)
    for note in found.notes:
        log.warning("%s", note)
    return list(Batch(classifier, None, Outputs(), jobs).results(found.cases))


class Batch:
    """One run over many cases, `jobs` at a time. `stopped` says why it did not try them all."""

    def __init__(self, classifier: Classifier, pacs: Pacs | None, outputs: Outputs, jobs: int | None) -> None:
        self.stopped: str | None = None
        self._classifier, self._pacs, self._outputs = classifier, pacs, outputs
        self._jobs = max(1, jobs or _JOBS[classifier.study.kind])
        self._failures = 0
        self._deadline = math.inf
        outputs.make_folders()

    def results(self, cases: Sequence[CaseFiles]) -> Generator[Result]:
        pending = deque((case, Future[Result]()) for case in cases)
        queue = pending.copy()
        with _scratch() as scratch:
            for _ in range(min(self._jobs, len(cases))):
                # An executor's threads would keep the program from ending while a dead connection times out.
                threading.Thread(target=self._serve, args=[queue, scratch], daemon=True).start()
            try:
                while pending:
                    case, future = pending.popleft()
                    while not future.done() and time.monotonic() < self._deadline:
                        wait([future], _POLL_S)
                    yield future.result() if future.done() else self._not_tried(case)
            finally:
                queue.clear()

    def stop(self, reason: str, grace_s: float) -> None:
        """Starts no more cases, and gives those under way this long."""
        self.stopped = reason
        self._deadline = time.monotonic() + grace_s

    def _serve(self, queue: deque[tuple[CaseFiles, Future[Result]]], scratch: Path) -> None:
        while True:
            try:
                case, future = queue.popleft()
            except IndexError:
                return
            try:
                future.set_result(self._not_tried(case) if self.stopped else self._counted(self._result(case, scratch)))
            except BaseException as error:
                future.set_exception(error)

    def _result(self, case: CaseFiles, scratch: Path) -> Result:
        result = Result(case, error=case.refusal)
        if case.refusal:
            return result
        try:
            with writing(scratch), case.opened(scratch, self._pacs.fetch if self._pacs else None) as sources:
                prediction = self._classifier.predict(case, sources, bool(self._outputs.heat_maps))
                # Every result is kept to the end, and its pictures need not be.
                result.prediction = prediction.model_copy(update={"heat_map": None})
                self._outputs.save(result, prediction, self._classifier, sources)
        except WardroundError as error:
            # A copy, since the traceback holds the case's pixels.
            result.error = type(error)(error.code, error.cause, error.remedy)
        except Exception as error:  # One odd file among a thousand must not cost the others their rows.
            cause = f"wardround hit an unexpected error: {type(error).__name__}: {str(error)[:200]}."
            result.error = WardroundError("internal_error", cause, "Report it, with the kind of file.")
        return result

    def _counted(self, result: Result) -> Result:
        """When the coordinator or the PACS is gone, a thousand cases need not each wait to find that out."""
        if result.error is None:
            self._failures = 0
        elif not isinstance(result.error, InputError):
            self._failures += 1
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            self.stopped = self.stopped or f"The run stopped after {MAX_FAILURES_IN_A_ROW} failures in a row."
        return result

    def _not_tried(self, case: CaseFiles) -> Result:
        error = WardroundError(NOT_TRIED, str(self.stopped), "Run it again, with --resume for a CSV.")
        return Result(case, error=error)


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder that only its owner can enter."""
    with tempfile.TemporaryDirectory(prefix="wardround-") as private:
        scratch = Path(private, "cases")
        scratch.mkdir()
        try:
            yield scratch
        finally:
            # A fetch that was given up can then add no file while the rest are being deleted.
            scratch.rename(Path(private, "ended"))
