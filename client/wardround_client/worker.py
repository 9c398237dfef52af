"""Checks a task against what this site has, and does it. An error leaves only as a code."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import cast, get_args

from wardround.errors import Cancelled, InputError, MismatchError, WardroundError
from wardround.imaging.prepare import preprocessing_key
from wardround.model.backbone import load_backbone
from wardround.protocol.replies import Failure, FailureCode, Progress, Reply
from wardround.protocol.tasks import Task
from wardround_client.answers import Answers
from wardround_client.dataset.domain import open_domain
from wardround_client.embeddings import Embeddings, OnProgress

log = logging.getLogger(__name__)


class Worker:
    """`find_folder` gives the folder that the site offered under a study's name and a domain's name."""

    def __init__(self, state: Path, find_folder: Callable[[str, str], Path | None], cache: Path | None = None) -> None:
        self._state = state
        self._cache = cache or state / "cache"
        self._find_folder = find_folder
        self._open: dict[Path, tuple[object, Embeddings]] = {}

    def perform(self, task: Task, on_progress: OnProgress) -> Reply:
        try:
            return self.answer(task, on_progress)
        except Cancelled:
            raise
        except Exception as error:
            self._open.clear()
            log.error("%s: %s", task.domain.id, error, exc_info=not isinstance(error, WardroundError))
            return Failure(code=_failure_code(error))

    def answer(self, task: Task, on_progress: OnProgress) -> Reply:
        """As `perform`, but raising errors whole, for a caller that is itself at the site."""
        task.versions.require_same("The coordinator")
        return Answers(self.embeddings(task, on_progress), on_progress).to(task.request)

    def embeddings(self, task: Task, on_progress: OnProgress) -> Embeddings:
        """The folder is checked against its digest once a round."""
        settings = task.study.settings
        folder = self._find_folder(settings.name, task.domain.name)
        if folder is None:
            cause = f"No domain {task.domain.name} was offered to the study {settings.name}."
            raise InputError("domain_not_offered", cause, "Offer it with `wardround site add`.")
        kept = self._state / "embeddings" / settings.name / task.domain.name / preprocessing_key(settings)
        key = (folder, task.round, task.study, task.domain)
        if kept not in self._open or self._open[kept][0] != key:
            self._open[kept] = key, self._check(task, folder, kept, on_progress)
        return self._open[kept][1]

    def _check(self, task: Task, folder: Path, kept: Path, on_progress: OnProgress) -> Embeddings:
        study = task.study
        load_backbone(study.settings.backbone, study.backbone_sha256)
        domain = open_domain(
            folder,
            study.settings,
            study.labels,
            self._cache,
            lambda done, total: on_progress(Progress(activity="reading", done=done, total=total)),
        )
        if domain.digest != task.domain.digest:
            cause = f"The cases in {folder} have changed since they were offered."
            raise MismatchError("domain_changed", cause, "Offer them again with `wardround site add`.")
        return Embeddings(kept, study, domain)


def _failure_code(error: Exception) -> FailureCode:
    if isinstance(error, WardroundError) and error.code in get_args(FailureCode):
        return cast(FailureCode, error.code)
    return "data_unusable" if isinstance(error, InputError) else "site_error"
