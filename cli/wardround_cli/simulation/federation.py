"""A whole study in one process: the coordinator's own round code, answered by the sites' own workers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import wardround
import wardround_client
import wardround_server
from wardround.errors import RoundError
from wardround.evaluation.confusion import confusion_matrix
from wardround.model.prototypes import Head
from wardround.model.version import read_model
from wardround.model.vit.backbone import pin_backbone
from wardround.protocol.domains import DomainRef
from wardround.protocol.labels import Label, label_key, numbered
from wardround.protocol.replies import Progress, Reply
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.tasks import StudyState, Task
from wardround_cli.simulation.data_folder import DataFolder, noise_key_of
from wardround_client.consent.account import set_noise_key
from wardround_client.consent.policy import DEFAULT_POLICY, Policy
from wardround_client.dataset.domain import Domain, label_names, open_domain
from wardround_client.work.embeddings import Embeddings
from wardround_client.work.scores import answer
from wardround_client.work.worker import Worker
from wardround_server.rounds.roster import Sites
from wardround_server.rounds.run import run_round

OnProgress = Callable[[str, Progress], None]
ONE_SITE = "site"


@dataclass(frozen=True)
class Arrival:
    """A domain, and the study as it stands once that domain's labels are in."""

    ref: DomainRef
    domain: Domain
    study: StudyState


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    folder: Path


@dataclass(frozen=True)
class LocalSites:
    """Every site under one `policy`. Errors are raised whole, since whoever simulates holds all the data."""

    worker: Worker
    policy: Policy
    on_progress: OnProgress

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        return [self.worker.answer(task, partial(self.on_progress, task.domain.name), self.policy) for task in tasks]

    def embeddings(self, arrival: Arrival) -> Embeddings:
        on_progress = partial(self.on_progress, arrival.ref.name)
        return self.worker.embeddings(arrival.study, arrival.ref, 0, on_progress, self.policy)


class Simulation:
    """Reads every folder when it is made, so that bad data is refused before any training.

    A run resumes only with the same data, settings and code, so no result is ever stale.
    """

    def __init__(
        self,
        data: DataFolder,
        state: Path,
        policy: Policy = DEFAULT_POLICY,
        one_site: bool = False,
        on_progress: OnProgress = lambda *_: None,
    ) -> None:
        self._data = data
        self._cache = state / "cache"
        self._of_this_code = state / _code_key()
        self._on_progress = on_progress
        self.policy = policy
        self.arrivals = list(_read_arrivals(data, self._cache, policy, one_site, on_progress))
        self.folder = self._of_this_code / _run_key(self.arrivals, policy)
        self.sites = self.sites_in(self.folder)

    def sites_in(self, state: Path) -> LocalSites:
        """Sites that keep their ledger in `state`, and so have sent nothing if it is new."""
        set_noise_key(state, noise_key_of(self._data.study))
        embeddings = self._of_this_code / "embeddings"
        worker = Worker(
            state, lambda study, name: self._data.sites.get(name), self._cache, lambda *_: self.policy, embeddings
        )
        return LocalSites(worker, self.policy, self._on_progress)

    def run(self, sites: Sites | None = None, name: str = "models") -> Iterator[Version]:
        """One round for each domain. Finished rounds are read back. Other `sites` need their own `name`.

        While the domains have only one class between them, they wait and arrive with the next.
        """
        published, waiting = None, []
        for number, arrival in enumerate(self.arrivals, start=1):
            folder = self.folder / name / str(number)
            waiting.append(arrival.ref)
            try:
                manifest = run_round(arrival.study, number, waiting, sites or self.sites, published, folder)
            except RoundError as error:
                if error.code == "too_few_classes" and number < len(self.arrivals):
                    continue
                raise
            published, waiting = folder if manifest.verdict.accepted else published, []
            yield Version(manifest, folder)

    def answers(self, version: Version, arrivals: Sequence[Arrival]) -> dict[str, np.ndarray]:
        """[labels, labels + 1] for the `test` rows of each of the `arrivals`, whether or not `version` learnt from it.

        They are exact, whatever noise the policy puts on the figures that a site reports.
        """
        weights, prototypes, familiar = read_model(version.folder, version.manifest)
        head, labels = Head.from_message(prototypes), len(self.arrivals[-1].study.labels)
        tables = {}
        for arrival in arrivals:
            embeddings = self.sites.embeddings(arrival)
            embeddings.keep(weights)
            tested = embeddings.tested(weights.digest, head)
            answers = answer(head, familiar, tested, labels)
            tables[arrival.ref.name] = confusion_matrix(tested.labels.numpy(), answers.numpy(), labels)
        return tables

    def with_exact_scores(self, version: Version) -> Manifest:
        """Its manifest, with the `answers` of each of its domains in place of the scores that they reported."""
        manifest, labels = version.manifest, len(version.manifest.study.labels)
        taught = {result.domain for result in manifest.domains}
        tables = self.answers(version, [each for each in self.arrivals if each.ref in taught])
        results = []
        for result in manifest.domains:
            table = tables[result.domain.name][:labels]
            exact = {"confusion": table[:, :labels].tolist(), "unfamiliar": table[:, -1].tolist(), "blurred": False}
            results.append(DomainResult.model_validate(dict(result) | exact | {"deviation": 0}))
        return manifest.model_copy(update={"domains": tuple(results)})


def _read_arrivals(
    data: DataFolder, cache: Path, policy: Policy, one_site: bool, on_progress: OnProgress
) -> Iterator[Arrival]:
    settings, backbone_sha256 = pin_backbone(data.study)
    labels = numbered(settings.labels)
    for name, folder in data.sites.items():
        for text in label_names(folder, settings, labels) if data.labels_grow else ():
            if not any(label_key(text) in label.keys for label in labels):
                labels.append(Label(id=len(labels), name=text))
        domain = open_domain(
            folder, settings, labels, cache, partial(_report_reading, on_progress, name), policy.exact_minimum
        )
        yield Arrival(
            DomainRef(site=ONE_SITE if one_site else name, name=name, digest=domain.digest),
            domain,
            StudyState(settings=settings, labels=labels, backbone_sha256=backbone_sha256),
        )


def _report_reading(on_progress: OnProgress, name: str, done: int, total: int) -> None:
    on_progress(name, Progress(activity="reading", done=done, total=total))


def _run_key(arrivals: Sequence[Arrival], policy: Policy) -> str:
    key = hashlib.sha256(policy.model_dump_json().encode())
    for arrival in arrivals:
        key.update(f"{arrival.ref.model_dump_json()} {arrival.study.model_dump_json()}".encode())
    return key.hexdigest()[:16]


def _code_key() -> str:
    key = hashlib.sha256()
    for package in (wardround, wardround_client, wardround_server):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            key.update(source.read_bytes())
    return key.hexdigest()[:16]
