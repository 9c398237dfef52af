"""Counts predictions in memory, so that none of them waits for the database."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from sqlalchemy.exc import SQLAlchemyError

from wardround.protocol.results import Prediction
from wardround_server.chores import repeating
from wardround_server.store import answers
from wardround_server.store.database import Database
from wardround_server.store.tables import now

_FLUSH_EVERY_S = 10

log = logging.getLogger(__name__)


class Tally:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: Counter[tuple[str, date, int, bool]] = Counter()
        self._counting, self._flushing = threading.Lock(), threading.Lock()

    def count(self, prediction: Prediction) -> None:
        key = prediction.study, now().date(), prediction.model_version, prediction.unfamiliar
        with self._counting:
            self._unwritten[key] += 1

    def flush(self) -> None:
        """Counts that cannot be written stay for the next time."""
        with self._flushing:
            with self._counting:
                taken = self._unwritten.copy()
            if not taken:
                return
            with self._database.writing() as session:
                for (study, day, version, is_unfamiliar), count in taken.items():
                    answers.add(session, study, day, version, count, count if is_unfamiliar else 0)
            with self._counting:
                self._unwritten -= taken

    @contextmanager
    def flushing(self) -> Iterator[None]:
        try:
            with repeating("store the counts of predictions", self.flush, _FLUSH_EVERY_S):
                yield
        finally:
            try:
                self.flush()
            except SQLAlchemyError as error:
                log.error("The last counts of predictions are lost: %s", error)
