"""Checks a task against what this site has, and does it. An error leaves only as a code."""

from collections.abc import Callable
from pathlib import Path

from wardround.errors import Cancelled, InputError, MismatchError
from wardround.imaging.prepare import preprocessing_key
from wardround.model.vit.backbone import load_backbone
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress, Reply
from wardround.protocol.tasks import Embed, StudyState, Task, TrainNetwork
from wardround_client.consent.policy import DEFAULT_POLICY, Policy
from wardround_client.dataset.domain import Domain, open_domain
from wardround_client.failures import failure
from wardround_client.work.answers import Answers
from wardround_client.work.embeddings import Embeddings, OnProgress


class Worker:
    """`find_folder` gives the folder that the site offered under a study's name and a domain's name.

    `find_policy` likewise gives the policy of a domain whose exemplars are replayed.
    """

    def __init__(
        self,
        state: Path,
        find_folder: Callable[[str, str], Path | None],
        cache: Path | None = None,
        find_policy: Callable[[str, str], Policy] = lambda study, name: DEFAULT_POLICY,
    ) -> None:
        self._state = state
        self._cache = cache or state / "cache"
        self._find_folder, self._find_policy = find_folder, find_policy
        self._open: dict[Path, tuple[object, Embeddings]] = {}

    def perform(self, task: Task, on_progress: OnProgress, policy: Policy = DEFAULT_POLICY) -> Reply:
        try:
            return self.answer(task, on_progress, policy)
        except Cancelled:
            raise
        except Exception as error:
            self._open.clear()
            return failure(task.domain.id, error)

    def answer(self, task: Task, on_progress: OnProgress, policy: Policy = DEFAULT_POLICY) -> Reply:
        """As `perform`, but raising errors whole, for a caller that is itself at the site."""
        task.versions.require_same("The coordinator")
        embeddings = self.embeddings(task.study, task.domain, task.round, on_progress, policy)
        if policy.epsilon and isinstance(task.request, Embed):
            from wardround_client.work.private_release import draw

            return draw(embeddings, task.request.weights, policy.epsilon, policy.patients_per_class, on_progress)
        replayed = [
            self.embeddings(
                task.study, ref, task.round, on_progress, self._find_policy(task.study.settings.name, ref.name)
            )
            for ref in (task.request.replay if isinstance(task.request, TrainNetwork) else ())
        ]
        return Answers(embeddings, on_progress, replayed).to(task.request)

    def embeddings(
        self, study: StudyState, ref: DomainRef, number: int, on_progress: OnProgress, policy: Policy = DEFAULT_POLICY
    ) -> Embeddings:
        """The folder is checked against its digest once in round `number`."""
        settings = study.settings
        folder = self._find_folder(settings.name, ref.name)
        if folder is None:
            cause = f"No domain {ref.name} was offered to the study {settings.name}."
            raise InputError("domain_not_offered", cause, "Offer it with `wardround site add`.")
        kept = self._state / "embeddings" / settings.name / ref.name / preprocessing_key(settings)
        key = (folder, number, study, ref, policy)
        if kept not in self._open or self._open[kept][0] != key:
            self._open[kept] = key, Embeddings(kept, study, self._check(study, ref, folder, on_progress, policy))
        return self._open[kept][1]

    def _check(
        self, study: StudyState, ref: DomainRef, folder: Path, on_progress: OnProgress, policy: Policy
    ) -> Domain:
        if not study.settings.drdn:
            load_backbone(study.settings.backbone, study.backbone_sha256)
        domain = open_domain(
            folder,
            study.settings,
            study.labels,
            self._cache,
            lambda done, total: on_progress(Progress(activity="reading", done=done, total=total)),
            policy.exact_minimum,
        )
        if domain.digest != ref.digest:
            cause = f"The cases in {folder} have changed since they were offered."
            raise MismatchError("domain_changed", cause, "Offer them again with `wardround site add`, and approve.")
        return domain
