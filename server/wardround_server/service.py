"""The two things that `wardround serve` can be: a coordinator, or one downloaded model."""

import logging
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.files import read_line
from wardround.protocol.results import Manifest
from wardround.protocol.views import StudyView
from wardround_server.chores import repeating
from wardround_server.flower.link import Link
from wardround_server.prediction.predictors import Predictors
from wardround_server.prediction.tally import Tally
from wardround_server.prediction.upload_space import UploadSpace
from wardround_server.refusals import Conflict, NotFound, Unauthenticated, Unavailable
from wardround_server.sequencer.queue import RoundQueue
from wardround_server.state import StateFolder, keep_line
from wardround_server.store import audit, sites, studies, tokens, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import SiteRow, StudyRow, TokenRow

if TYPE_CHECKING:
    from wardround.model.predictor import Predictor

_TAKE_OVER_EVERY_S = 0.5
_FOLLOW_MODELS_EVERY_S = 1
_SWEEP_EVERY_S = 10

log = logging.getLogger(__name__)


class Service(ABC):
    """What both have: tokens, an audit log, studies to read, and predictions."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self.predictors = Predictors()
        self._has_models = False
        with FileLock(state.locks / "starting"):
            self.database = Database(state.database_url)
            with self.database.writing() as session:
                self._require_own_database(session)
                self._ensure_admin_token(session)
        self.tally = Tally(self.database)
        self.uploads = UploadSpace(state)
        self.uploads.sweep()

    def _require_own_database(self, session: Session) -> None:
        """A forgotten variable would otherwise start an empty coordinator, or a second sequencer."""
        state = self.state
        is_new_folder = not (state.admin_token_file.exists() or state.ca_key_file.exists())
        if is_new_folder and session.scalar(select(TokenRow.id).limit(1)):
            cause = f"The database belongs to a coordinator whose state folder is not {state.root}."
        elif any(state.models.glob("*/*")) and not session.scalar(select(StudyRow.name).limit(1)):
            cause = f"{state.root} holds models, and the database {self.database.engine.url} knows of none."
        else:
            return
        remedy = (
            "Give --state and WARDROUND_DATABASE_URL as at earlier starts. `wardround restore` moves a coordinator."
        )
        raise InputError("database_mismatch", cause, remedy)

    def _ensure_admin_token(self, session: Session) -> None:
        try:
            tokens.authenticate(session, read_line(self.state.admin_token_file) or "")
        except Unauthenticated:
            _, secret = tokens.issue(session, audit.SYSTEM, "admin", "admin")
            keep_line(self.state.admin_token_file, secret)
            log.info("Made an admin token in %s", self.state.admin_token_file)

    @contextmanager
    def running(self, local_url: str = "") -> Iterator[None]:
        with (
            closing(self.database),
            closing(self.uploads),
            self.tally.flushing(),
            repeating("delete what a crash left of uploads", self.uploads.sweep, _SWEEP_EVERY_S),
            repeating("follow the published models", self._follow_models, _FOLLOW_MODELS_EVERY_S),
            self._leading(local_url),
        ):
            yield

    @contextmanager
    def _leading(self, local_url: str) -> Iterator[None]:
        self._receive_commands(local_url)
        yield

    def _receive_commands(self, local_url: str) -> None:
        if local_url:
            keep_line(self.state.local_url_file, local_url)

    def _follow_models(self) -> None:
        self.predictors.keep(self._published_folders())
        self._has_models = True

    def interrupt(self) -> None:  # noqa: B027
        """Ends what would hold connections open. Repeatable."""

    def still_starting(self) -> str | None:
        return None if self._has_models else "its models to load"

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.state.root).free

    def predictor(self, study: str) -> "Predictor":
        """Of the version that is published now. Another process may replace and purge it while it loads."""
        while True:
            folder = self._published_folder(study)
            if folder is None:
                raise no_published_model(study)
            try:
                return self.predictors.get(folder)
            except Unavailable:
                if self._published_folder(study) == folder:
                    raise

    def revoke_token(self, actor: str, token_id: int) -> None:
        with self.database.writing() as session:
            tokens.revoke(session, actor, tokens.get(session, token_id))

    @abstractmethod
    def studies(self) -> list[StudyView]: ...

    @abstractmethod
    def study(self, name: str) -> tuple[StudyView, Path | None]:
        """The study, and the folder of its published version."""

    @abstractmethod
    def _published_folder(self, study: str) -> Path | None: ...

    @abstractmethod
    def _published_folders(self) -> list[Path]: ...


class Coordinator(Service):
    """Any number of processes serve one state folder. The one that holds its lock, which the system hands on only
    when that process ends, is the sequencer: it runs the rounds and the SuperLink.
    """

    def __init__(self, state: StateFolder, link: Link, public_url: str) -> None:
        super().__init__(state)
        self.link = link
        self.public_url = public_url
        self.queue = RoundQueue(self.database, link, state.models)
        self.is_sequencer = False
        self._seat = FileLock(state.locks / "sequencer", timeout=0, thread_local=False)
        self._changing_role = threading.Lock()
        self._is_stopping = self._has_started = False

    @contextmanager
    def _leading(self, local_url: str) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._step_down)
            self._take_over(local_url)
            if not self.is_sequencer:
                log.info("Another process runs the rounds of this state folder. This one takes over if it ends.")
            stack.enter_context(repeating("take over", lambda: self._take_over(local_url), _TAKE_OVER_EVERY_S))
            yield

    def _take_over(self, local_url: str) -> None:
        with self._changing_role:
            if self._is_stopping or not (self.is_sequencer or self._win_seat()):
                return
            self._receive_commands(local_url)

    def _win_seat(self) -> bool:
        try:
            self._seat.acquire()
        except Timeout:
            return False
        self.is_sequencer = True
        log.info("This process runs the rounds and the SuperLink.")
        self.link.start()
        self.queue.start()
        return True

    def _step_down(self) -> None:
        self.interrupt()
        # A round that is still computing keeps the lock until the process has ended.
        if self.is_sequencer and self.queue.join():
            self._seat.release()

    def interrupt(self) -> None:
        """Sites keep working on a running round, which the next sequencer goes on with."""
        with self._changing_role:
            self._is_stopping = True
        self.queue.stop()
        self.link.stop()

    def still_starting(self) -> str | None:
        """A SuperLink that starts later, after a crash or a takeover, is no reason to turn predictions away."""
        self._has_started = self._has_started or not self.is_sequencer or self.link.is_ready()
        return super().still_starting() if self._has_started else "its Flower SuperLink to start"

    def enrolled_nodes(self) -> set[str]:
        with self.database.reading() as session:
            return {node for node in session.scalars(select(SiteRow.node_id)) if node}

    def revoke_token(self, actor: str, token_id: int) -> None:
        """A site loses its Flower key with its token."""
        with self.database.writing() as session:
            token = tokens.get(session, token_id)
            if token.role == "site" and not token.revoked_at:
                sites.shut_out(session, actor, token.name)
            tokens.revoke(session, actor, token)

    def studies(self) -> list[StudyView]:
        with self.database.reading() as session:
            return [view_of(study) for study in studies.every(session)]

    def study(self, name: str) -> tuple[StudyView, Path | None]:
        with self.database.reading() as session:
            study = studies.get(session, name)
            return view_of(study), self._folder_of(study)

    def _published_folder(self, study: str) -> Path | None:
        with self.database.reading() as session:
            return self._folder_of(studies.get(session, study))

    def _published_folders(self) -> list[Path]:
        with self.database.reading() as session:
            folders = map(self._folder_of, studies.every(session))
            return [folder for folder in folders if folder]

    def _folder_of(self, study: StudyRow) -> Path | None:
        version = study.published_version
        return None if version is None else versions.folder_of(self.state.models, study, version)


class OneModel(Service):
    """Loads the model at once, so that a wrong folder or a missing backbone stops the start."""

    def __init__(self, state: StateFolder, folder: Path) -> None:
        super().__init__(state)
        self._manifest = manifest = self.predictors.load(folder).manifest
        self._study = StudyView.of(manifest.study, manifest.version)
        self._folder = folder

    def manifest(self, study: str, version: int) -> Manifest:
        served = self.study(study)[0].published_version
        if version != served:
            cause = f"This service has only version {served} of {study}."
            raise NotFound("version_not_found", cause, "Ask the study's coordinator for other versions.")
        return self._manifest

    def studies(self) -> list[StudyView]:
        return [self._study]

    def study(self, name: str) -> tuple[StudyView, Path | None]:
        if name != self._study.name:
            raise studies.unknown(name)
        return self._study, self._folder

    def _published_folder(self, study: str) -> Path | None:
        return self.study(study)[1]

    def _published_folders(self) -> list[Path]:
        return [self._folder]


def no_published_model(study: str) -> Conflict:
    cause = f"The study {study} has no published model."
    return Conflict("no_published_model", cause, "Ask its coordinator to run a round, or to publish a version.")


def view_of(study: StudyRow) -> StudyView:
    return StudyView.of(studies.state_of(study), study.published_version, study.archived)
