"""A whole study in one process: the coordinator's own round code, answered by the sites' own workers."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import wardround
import wardround_client
import wardround_server
from wardround.model.version import read_weights
from wardround.model.vit.backbone import pin_backbone
from wardround.protocol.domains import DomainRef
from wardround.protocol.labels import Label, label_key, numbered
from wardround.protocol.replies import Means, Progress, Reply, Scores
from wardround.protocol.results import Manifest
from wardround.protocol.tasks import Classifier, Embed, Prototypes, Score, StudyState, Task
from wardround_cli.simulation.data_folder import DataFolder
from wardround_client.dataset.domain import Domain, label_names, open_domain
from wardround_client.work.worker import Worker
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.run import run_round
from wardround_server.rounds.sites import Sites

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


class LocalSites:
    """`folders` is by domain name. Errors are raised whole, since whoever simulates holds all the data."""

    def __init__(self, state: Path, cache: Path, folders: Mapping[str, Path], on_progress: OnProgress) -> None:
        self.worker = Worker(state, lambda study, domain: folders.get(domain), cache)
        self._on_progress = on_progress

    def ask(self, tasks: Sequence[Task]) -> list[Reply]:
        return [self.worker.answer(task, partial(self._on_progress, task.domain.name)) for task in tasks]


class Simulation:
    """Reads every folder when it is made, so that bad data is refused before any training."""

    def __init__(
        self, data: DataFolder, state: Path, one_site: bool = False, on_progress: OnProgress = lambda *_: None
    ) -> None:
        cache = state / "cache"
        self.arrivals = list(_read_arrivals(data, cache, one_site, on_progress))
        self.folder = state / _run_key(self.arrivals)
        self.sites = LocalSites(self.folder, cache, data.sites, on_progress)

    def run(self, sites: Sites | None = None, name: str = "models") -> Iterator[Version]:
        """One round for each domain. Finished rounds are read back. Other `sites` need their own `name`."""
        published = None
        for number, arrival in enumerate(self.arrivals, start=1):
            folder = self.folder / name / str(number)
            manifest = run_round(arrival.study, number, [arrival.ref], sites or self.sites, published, folder)
            published = folder if manifest.verdict.accepted else published
            yield Version(manifest, folder)

    def confusion(self, version: Version, instead: Prototypes | None = None) -> np.ndarray:
        """[true, predicted] on every domain's `test` rows, whether or not `version` learnt from that domain.

        It classifies by the version's own prototypes, unless others are given `instead`.
        """
        study, (adapter, prototypes) = self.arrivals[-1].study, read_weights(version.folder, version.manifest)
        domains = [arrival.ref for arrival in self.arrivals]
        roster = Roster(self.sites, study, len(domains), domains, [])
        roster.ask(Embed(weights=adapter), Means)
        classifier = Classifier(adapter=adapter.digest, prototypes=instead or prototypes)
        scores = roster.ask(Score(classifier=classifier), Scores)
        return np.sum([each.confusion for each in scores.values()], axis=0)


def _read_arrivals(data: DataFolder, cache: Path, one_site: bool, on_progress: OnProgress) -> Iterator[Arrival]:
    settings, backbone_sha256 = pin_backbone(data.study)
    labels = numbered(settings.labels)
    for name, folder in data.sites.items():
        for text in label_names(folder, settings) if data.labels_grow else ():
            if not any(label_key(text) in label.keys for label in labels):
                labels.append(Label(id=len(labels), name=text))
        domain = open_domain(folder, settings, labels, cache, partial(_report_reading, on_progress, name))
        yield Arrival(
            DomainRef(site=ONE_SITE if one_site else name, name=name, digest=domain.digest),
            domain,
            StudyState(settings=settings, labels=labels, backbone_sha256=backbone_sha256),
        )


def _report_reading(on_progress: OnProgress, name: str, done: int, total: int) -> None:
    on_progress(name, Progress(activity="reading", done=done, total=total))


def _run_key(arrivals: Sequence[Arrival]) -> str:
    """A run resumes only with the same data, settings and code, so no result is ever stale."""
    key = hashlib.sha256()
    for arrival in arrivals:
        key.update(f"{arrival.ref.model_dump_json()} {arrival.study.model_dump_json()}".encode())
    for package in (wardround, wardround_client, wardround_server):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            key.update(source.read_bytes())
    return key.hexdigest()[:16]
