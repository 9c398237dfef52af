"""The two things that `wardround serve` can be: a coordinator, or one downloaded model."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from wardround.files import write_whole
from wardround.protocol.tasks import StudyState
from wardround_server.flower.link import Link
from wardround_server.predictors import Predictors
from wardround_server.refusals import Unauthenticated
from wardround_server.rounds.queue import RoundQueue
from wardround_server.state import StateFolder, read_line
from wardround_server.store import audit, sites, studies, tokens, versions
from wardround_server.store.database import Database
from wardround_server.store.tables import StudyRow

log = logging.getLogger(__name__)


class StudyView(StudyState):
    name: str
    published_version: int | None

    @classmethod
    def of(cls, state: StudyState, published_version: int | None) -> "StudyView":
        return cls(**dict(state), name=state.settings.name, published_version=published_version)


class Service(ABC):
    """What both have: tokens, an audit log, studies to read, and predictions."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self.database = Database(state.database_url)
        self.predictors = Predictors()
        self._ensure_admin_token()
        # Whatever a crash left here is a patient's image.
        shutil.rmtree(state.uploads, ignore_errors=True)
        state.uploads.mkdir(mode=0o700, exist_ok=True)

    def _ensure_admin_token(self) -> None:
        with self.database.writing() as session:
            try:
                tokens.authenticate(session, read_line(self.state.admin_token_file) or "")
            except Unauthenticated:
                _, secret = tokens.issue(session, audit.SYSTEM, "admin", "admin")
                write_whole(self.state.admin_token_file, f"{secret}\n".encode())
                log.info("Made an admin token in %s", self.state.admin_token_file)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.database.close()

    def interrupt(self) -> None:  # noqa: B027
        """Ends what would hold connections open. Repeatable."""

    def is_ready(self) -> bool:
        return True

    def revoke_token(self, actor: str, token_id: int) -> None:
        with self.database.writing() as session:
            tokens.revoke(session, actor, tokens.get(session, token_id))

    @abstractmethod
    def studies(self) -> list[StudyView]: ...

    @abstractmethod
    def study(self, name: str) -> tuple[StudyView, Path | None]:
        """The study, and the folder of its published version."""


class Coordinator(Service):
    def __init__(self, state: StateFolder, link: Link, public_url: str) -> None:
        super().__init__(state)
        self.link = link
        self.public_url = public_url
        self.queue = RoundQueue(self.database, link, state.models, self.predictors)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().running())
            self.queue.start()
            stack.callback(self.queue.join)
            stack.callback(self.interrupt)
            self.link.start()
            for study in self.studies():
                self.load_ahead(study.name)
            yield

    def interrupt(self) -> None:
        """Sites keep working on a running round, which goes on after the next start."""
        self.queue.stop()
        self.link.stop()

    def load_ahead(self, study: str) -> None:
        if folder := self.study(study)[1]:
            self.predictors.load_ahead(folder)

    def is_ready(self) -> bool:
        return self.link.is_ready()

    def revoke_token(self, actor: str, token_id: int) -> None:
        """A site loses its Flower key with its token. No round addresses it again, even if Flower is down."""
        with self.database.writing() as session:
            token = tokens.get(session, token_id)
            is_site = token.role == "site" and not token.revoked_at
            node_id = sites.shut_out(session, actor, token.name) if is_site else None
            tokens.revoke(session, actor, token)
        self.retire_node(node_id)

    def retire_node(self, node_id: str | None) -> None:
        if node_id is None:
            return
        try:
            self.link.unregister_node(node_id)
        except Exception as error:
            log.warning("Flower still knows the key of node %s, which gets no more tasks: %s", node_id, error)

    def studies(self) -> list[StudyView]:
        with self.database.reading() as session:
            return [view_of(study) for study in studies.every(session)]

    def study(self, name: str) -> tuple[StudyView, Path | None]:
        with self.database.reading() as session:
            study = studies.get(session, name)
            version = study.published_version
            folder = None if version is None else versions.folder_of(self.state.models, study, version)
            return view_of(study), folder


class OneModel(Service):
    """Loads the model at once, so that a wrong folder or a missing backbone stops the start."""

    def __init__(self, state: StateFolder, folder: Path) -> None:
        super().__init__(state)
        manifest = self.predictors.load(folder).manifest
        self._study = StudyView.of(manifest.study, manifest.version)
        self._folder = folder
        self.predictors.load_ahead(folder)

    def studies(self) -> list[StudyView]:
        return [self._study]

    def study(self, name: str) -> tuple[StudyView, Path | None]:
        if name != self._study.name:
            raise studies.unknown(name)
        return self._study, self._folder


def view_of(study: StudyRow) -> StudyView:
    return StudyView.of(studies.state_of(study), study.published_version)
