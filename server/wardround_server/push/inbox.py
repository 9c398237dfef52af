"""The images that have been pushed, case by case, until a case is answered or given up."""

import hashlib
import io
import itertools
import shutil
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from wardround.errors import ImageError
from wardround.imaging.dicom.instances import Instance, read_instance
from wardround.imaging.dicom.selection import Series, is_localiser
from wardround.imaging.entries import Entry
from wardround.imaging.series_rules import SeriesRule
from wardround_server.api.limits import Allowance
from wardround_server.prediction.upload_space import UploadSpace
from wardround_server.refusals import TooLarge

MAX_CASE_BYTES = 1 << 30
MAX_HELD_BYTES = 4 << 30
MAX_IMAGES_IN_A_CASE = 5000
MAX_CASES = 1000
MAX_CASES_A_MINUTE = 600

_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")


@dataclass(eq=False)
class PushedCase:
    """One series, or one examination if a case takes several series. With no `series_uid` it is the latter.

    `arrived` has the series and the instance of all that came, since the PACS counts all. Only the images that the
    model may need are in `folder`, and `kept` has their sizes. The log calls a case by its `number`.
    """

    number: int
    caller: str
    study_uid: str
    series_uid: str
    folder: Path
    arrived: set[tuple[str, str]] = field(default_factory=set)
    kept: dict[tuple[str, str], int] = field(default_factory=dict)
    held_bytes: int = 0
    changed_at: float = 0


@dataclass(frozen=True)
class Snapshot:
    """A case at one moment. `counts` has the number of instances that have arrived of each series."""

    case: PushedCase
    changed_at: float
    counts: Counter[str]
    kept_series: frozenset[str]


class Inbox:
    """Any number of threads may call it."""

    def __init__(self, space: UploadSpace, rules: Mapping[str, SeriesRule]) -> None:
        self._folder = space.new_folder()
        self._rules = rules
        # A 4D scan may be stored as a series for each phase or slice.
        self._by_examination = len(rules) > 1 or any(rule.picks_a_volume for rule in rules.values())
        self._cases: dict[tuple[str, str], PushedCase] = {}
        self._numbers = itertools.count(1)
        self._new_cases = Allowance(MAX_CASES_A_MINUTE, 60)
        self._lock = threading.Lock()

    def receive(self, caller: str, content: bytes) -> None:
        """`content` is one DICOM file. One that comes again replaces itself, so a transfer can be repeated."""
        instance = read_instance(Entry("An image", len(content), lambda: io.BytesIO(content)), _UIDS)
        study_uid, series_uid, instance_uid = uids = [instance.text(keyword) for keyword in _UIDS]
        if not all(uids):
            raise ImageError("dicom_unidentified", "An image lacks one of its UIDs.", "Send it with its UIDs.")
        key = series_uid, instance_uid
        with self._lock:
            case = self._case(caller, study_uid, "" if self._by_examination else series_uid)
            case.changed_at = time.monotonic()
            if key not in case.arrived and len(case.arrived) >= MAX_IMAGES_IN_A_CASE:
                raise _over_limit(f"{MAX_IMAGES_IN_A_CASE:,} images in a case")
            if self._is_wanted(instance):
                self._keep(case, key, content)
            case.arrived.add(key)

    def quiet_for(self, seconds: float) -> list[Snapshot]:
        with self._lock:
            quiet = [case for case in self._cases.values() if time.monotonic() - case.changed_at >= seconds]
            return [_snapshot(case) for case in quiet]

    def take(self, snapshot: Snapshot) -> bool:
        """Hands the case and its folder over, unless more has come since the snapshot."""
        case = snapshot.case
        with self._lock:
            is_unchanged = case.changed_at == snapshot.changed_at
            return is_unchanged and self._cases.pop((case.study_uid, case.series_uid), None) is case

    def close(self) -> int:
        """Deletes every image, and returns how many cases were waiting."""
        with self._lock:
            count = sum(bool(case.kept) for case in self._cases.values())
            self._cases.clear()
            # In one step, so that a case that is being read fails, and is not answered from what is left of it.
            doomed = self._folder.rename(f"{self._folder}-ended")
        shutil.rmtree(doomed, ignore_errors=True)
        return count

    def _case(self, caller: str, study_uid: str, series_uid: str) -> PushedCase:
        key = study_uid, series_uid
        if key not in self._cases:
            if len(self._cases) >= MAX_CASES:
                raise _over_limit(f"{MAX_CASES:,} waiting cases")
            if self._new_cases.use(caller):
                raise _over_limit(f"{MAX_CASES_A_MINUTE} cases a minute")
            number = next(self._numbers)
            folder = self._folder / str(number)
            folder.mkdir()
            self._cases[key] = PushedCase(number, caller, study_uid, series_uid, folder)
        return self._cases[key]

    def _is_wanted(self, instance: Instance) -> bool:
        is_meant = not self._rules or any(map(Series([instance]).matches, self._rules.values()))
        return is_meant and instance.is_image and not is_localiser(instance)

    def _keep(self, case: PushedCase, key: tuple[str, str], content: bytes) -> None:
        more_bytes = len(content) - case.kept.get(key, 0)
        if case.held_bytes + more_bytes > MAX_CASE_BYTES:
            raise _over_limit(f"{MAX_CASE_BYTES >> 30} GiB in a case")
        if sum(each.held_bytes for each in self._cases.values()) + more_bytes > MAX_HELD_BYTES:
            raise _over_limit(f"{MAX_HELD_BYTES >> 30} GiB of waiting images")
        # If the disk is full, the image counts as missing even if it had come before.
        case.arrived.discard(key)
        (case.folder / hashlib.sha256(repr(key).encode()).hexdigest()).write_bytes(content)
        case.kept[key] = len(content)
        case.held_bytes += more_bytes


def _snapshot(case: PushedCase) -> Snapshot:
    counts = Counter(series for series, _ in case.arrived)
    return Snapshot(case, case.changed_at, counts, frozenset(series for series, _ in case.kept))


def _over_limit(limit: str) -> TooLarge:
    return TooLarge("over_limit", f"Over the limit of {limit}.", "Send less, or again later.")
