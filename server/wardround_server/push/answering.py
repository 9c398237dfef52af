"""Classifies each pushed case once it is whole, and sends its report to the PACS.

DICOM marks no end of a series. A sender that is cancelled hangs up politely, and a volume without its last slices
looks like a shorter one. So a case is whole only when the PACS counts just as many images as have arrived.
"""

import hashlib
import logging
import shutil
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from pydicom import Dataset

from wardround.errors import WardroundError
from wardround.reports.origin import read_origin
from wardround.reports.structured import structured_report
from wardround_server.push import archive
from wardround_server.push.inbox import MAX_CASES, Inbox, PushedCase, Snapshot
from wardround_server.push.settings import PushSettings
from wardround_server.refusals import Unavailable
from wardround_server.service import OneModel

_ANSWERS_REMEMBERED = 10_000

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Unsent:
    case: PushedCase
    report: Dataset
    made_at: float


class Answering:
    """For one thread. Its log names a case by a number of its own, and quotes nothing of an image."""

    def __init__(self, settings: PushSettings, service: OneModel, inbox: Inbox) -> None:
        self._settings = settings
        self._service = service
        self._inbox = inbox
        self._unsent: list[_Unsent] = []
        # A PACS may send an examination again whenever it grows, as it does by each report.
        self._answered: deque[bytes] = deque(maxlen=_ANSWERS_REMEMBERED)
        self._hindrances: WeakKeyDictionary[PushedCase, tuple[float, str]] = WeakKeyDictionary()

    @property
    def unsent_reports(self) -> int:
        return len(self._unsent)

    def work(self) -> None:
        for unsent in list(self._unsent):
            if self._is_due(unsent.case):
                self._send(unsent)
        for snapshot in self._inbox.quiet_for(self._settings.quiet_seconds):
            if self._is_due(snapshot.case):
                self._consider(snapshot)

    def _consider(self, snapshot: Snapshot) -> None:
        case = snapshot.case
        hindrance = self._what_is_missing(snapshot) if snapshot.kept_series else None
        if hindrance and self._waits(case, hindrance, since=snapshot.changed_at):
            return
        if not self._inbox.take(snapshot):
            return
        try:
            if hindrance:
                _log(logging.WARNING, case, f"is given up, and gets no report. {hindrance}")
            elif not snapshot.kept_series:
                _log(logging.INFO, case, "is left out: it has no image that the settings ask for.")
            else:
                self._answer(case)
        finally:
            shutil.rmtree(case.folder, ignore_errors=True)

    def _what_is_missing(self, snapshot: Snapshot) -> str | None:
        case, rules = snapshot.case, self._settings.series
        if len(self._unsent) >= MAX_CASES:
            return "Too many reports are waiting for the PACS."
        try:
            listed = archive.list_series(self._settings, case.study_uid, case.series_uid)
        except Unavailable as error:
            return str(error)
        if not snapshot.kept_series <= {series.uid for series in listed}:
            return "The PACS does not hold the series, so nothing shows that it is whole."
        for name, rule in rules.items():
            if not case.series_uid and not any(series.may_match(rule) for series in listed):
                return f"The examination has no series for the input {name}."
        for series in listed:
            arrived = snapshot.counts[series.uid]
            may_be_needed = not case.series_uid and any(map(series.may_match, rules.values()))
            if not (may_be_needed or series.uid in snapshot.kept_series):
                continue
            if series.images is None:
                return "The PACS does not say how many images a series has (Number of Series Related Instances)."
            if series.images != arrived:
                return f"{arrived:,} images of a series have arrived, and the PACS has {series.images:,}."
        return None

    def _answer(self, case: PushedCase) -> None:
        images = _fingerprint(case)
        if images in self._answered:
            _log(logging.INFO, case, "has been answered before, and gets no second report.")
            return
        try:
            unsent = _Unsent(case, self._classify(case), time.monotonic())
        except WardroundError as error:
            _log(logging.WARNING, case, f"gets no report ({error.code}). `wardround predict` on its files says why.")
        except Exception as error:
            _log(logging.ERROR, case, f"gets no report, because of an unexpected {type(error).__name__}.")
        else:
            self._answered.append(images)
            self._unsent.append(unsent)
            self._send(unsent)

    def _classify(self, case: PushedCase) -> Dataset:
        (view,) = self._service.studies()
        rules = self._settings.series
        sources = dict.fromkeys(view.settings.inputs, case.folder)
        prediction = self._service.predictor(view.name).predict(sources, series=rules)
        report = structured_report(prediction, view.labels, read_origin(view.settings, sources, rules))
        self._service.tally.count(prediction)
        return report

    def _send(self, unsent: _Unsent) -> None:
        case = unsent.case
        try:
            archive.store(self._settings, unsent.report)
            _log(logging.INFO, case, f"is answered from {len(case.kept):,} image(s), and the PACS has its report.")
        except Unavailable as error:
            if self._waits(case, str(error), since=unsent.made_at):
                return
            with suppress(ValueError):
                self._answered.remove(_fingerprint(case))
            _log(logging.WARNING, case, f"is given up, and its report is deleted. {error}")
        self._unsent.remove(unsent)

    def _is_due(self, case: PushedCase) -> bool:
        return case not in self._hindrances or time.monotonic() >= self._hindrances[case][0]

    def _waits(self, case: PushedCase, hindrance: str, since: float) -> bool:
        """Whether the case gets another try. The same hindrance is logged once."""
        now = time.monotonic()
        if now - since >= 60 * self._settings.patience_minutes:
            return False
        if case not in self._hindrances or self._hindrances[case][1] != hindrance:
            _log(logging.WARNING, case, f"waits. {hindrance}")
        self._hindrances[case] = now + self._settings.quiet_seconds, hindrance
        return True


def _fingerprint(case: PushedCase) -> bytes:
    return hashlib.sha256(repr(sorted(case.kept)).encode()).digest()


def _log(level: int, case: PushedCase, what: str) -> None:
    log.log(level, "Pushed case %d from %s %s", case.number, case.caller, what)
