"""Checks a task against what this site has, and does it. An error leaves only as a code."""

from collections.abc import Callable
from pathlib import Path
from typing import assert_never

from wardround.errors import Cancelled, InputError, MismatchError
from wardround.imaging.prepare import preprocessing_key
from wardround.model.vit.backbone import require_backbone
from wardround.protocol import tasks
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Progress, Reply
from wardround.protocol.tasks import StudyState, Task
from wardround_client.consent.account import Account, account_name
from wardround_client.consent.policy import DEFAULT_POLICY, Policy
from wardround_client.dataset.domain import Domain, open_domain
from wardround_client.failures import failure
from wardround_client.history import history_of
from wardround_client.state import SiteState
from wardround_client.work.drdn import train_network
from wardround_client.work.embeddings import Embeddings, OnProgress
from wardround_client.work.evaluation import evaluate
from wardround_client.work.judge import Judge
from wardround_client.work.releases import Releases
from wardround_client.work.scores import scores
from wardround_client.work.training import train_adapter


def _from_the_hub(study: StudyState, on_progress: OnProgress) -> None:
    require_backbone(study.settings.backbone, study.backbone_sha256)


class Worker:
    """`find_folder` gives the folder that the site offered under a study's name and a domain's name.

    `find_policy` likewise gives the policy of a domain whose exemplars are replayed. Pixels and embeddings are kept in
    `state`, unless a `cache` of pixels and a folder of `embeddings` are shared with other workers. `fetch_backbone`
    returns once a study's backbone can be loaded.
    """

    def __init__(
        self,
        state: Path,
        find_folder: Callable[[str, str], Path | None],
        cache: Path | None = None,
        find_policy: Callable[[str, str], Policy] = lambda study, name: DEFAULT_POLICY,
        embeddings: Path | None = None,
        fetch_backbone: Callable[[StudyState, OnProgress], None] = _from_the_hub,
    ) -> None:
        self._state = state
        self._cache = cache or state / "cache"
        self._embeddings = embeddings or state / "embeddings"
        self._find_folder = find_folder
        self._find_policy = find_policy
        self._fetch_backbone = fetch_backbone
        self._open: dict[Path, tuple[object, Domain]] = {}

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
        account = Account(self._state, account_name(task.study, embeddings.domain, policy))
        releases = Releases(embeddings, policy, account)
        request = task.request
        match request:
            case tasks.Summarise():
                return releases.summary(request)
            case tasks.Project():
                return releases.projection(request)
            case tasks.Compare():
                return Judge(releases).comparison(request)
            case tasks.Calibrate():
                return Judge(releases).overconfidence(request.classifier)
            case tasks.Cover():
                return Judge(releases).coverage(request.classifier)
            case tasks.Score():
                return scores(releases, request)
            case tasks.Rank():
                return Judge(releases).histograms(request)
            case tasks.Evaluate():
                return evaluate(releases, request)
            case tasks.TrainAdapter():
                return train_adapter(request, embeddings)
            case tasks.TrainNetwork():
                return train_network(
                    request, embeddings, [self._replayed(task, ref, on_progress) for ref in request.replay]
                )
        assert_never(request)

    def embeddings(
        self, study: StudyState, ref: DomainRef, number: int, on_progress: OnProgress, policy: Policy = DEFAULT_POLICY
    ) -> Embeddings:
        """The folder is checked against its digest once in round `number`."""
        settings = study.settings
        folder = self._find_folder(settings.name, ref.name)
        if folder is None:
            cause = f"No domain {ref.name} was offered to the study {settings.name}."
            raise InputError("domain_not_offered", cause, "Offer it with `wardround site add`.")
        kept = self._kept(study, ref.name)
        key = (folder, number, study, ref, policy)
        if kept not in self._open or self._open[kept][0] != key:
            self._open[kept] = key, self._check(study, ref, folder, on_progress, policy)
        return Embeddings(kept, study, self._open[kept][1], on_progress)

    def embeddings_of(self, study: StudyState, name: str, domain: Domain, on_progress: OnProgress) -> Embeddings:
        """For work that the site does for itself, on a `domain` that it has read."""
        return Embeddings(self._kept(study, name), study, domain, on_progress)

    def _kept(self, study: StudyState, name: str) -> Path:
        return self._embeddings / study.settings.name / name / preprocessing_key(study.settings)

    def _replayed(self, task: Task, ref: DomainRef, on_progress: OnProgress) -> Embeddings:
        policy = self._find_policy(task.study.settings.name, ref.name)
        return self.embeddings(task.study, ref, task.round, on_progress, policy)

    def _check(
        self, study: StudyState, ref: DomainRef, folder: Path, on_progress: OnProgress, policy: Policy
    ) -> Domain:
        self._fetch_backbone(study, on_progress)
        site = SiteState(self._state)
        domain = open_domain(
            folder,
            study.settings,
            study.labels,
            self._cache,
            lambda done, total: on_progress(Progress(activity="reading", done=done, total=total)),
            policy.exact_minimum,
            history_of(site, site.offered(study.settings.name, ref.name)),
            validates=policy.validates,
        )
        if domain.digest != ref.digest:
            cause = f"The cases in {folder} have changed since they were offered."
            raise MismatchError("domain_changed", cause, "Offer them again with `wardround site add`, and approve.")
        return domain
