"""The steps of a round. A simulation and the service both run this, so benchmarks measure what ships."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

from wardround.files import atomic_folder, write_atomically
from wardround.model.version import MANIFEST_FILE, WEIGHTS_FILE, pack_weights, read_manifest
from wardround.protocol import wire
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Scores
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.tasks import Score, StudyState
from wardround_server.rounds import dk_ddil, drdn
from wardround_server.rounds.contributions import FEDERATION_FILE, Federation, write_decoder
from wardround_server.rounds.failures import explain
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.sites import Sites
from wardround_server.rounds.start import Start, resume
from wardround_server.rounds.statistics import Candidate
from wardround_server.rounds.trust import gauge

_CHOOSE = {"dk-ddil": dk_ddil.choose, "drdn": drdn.choose}


def run_round(
    study: StudyState,
    number: int,
    arrivals: Sequence[DomainRef],
    sites: Sites,
    parent: Path | None,
    folder: Path,
    leaving: Collection[str] = (),
) -> Manifest:
    """Make the model version in `folder` from the one in `parent`. A version that is there already stands.

    `leaving` holds the ids of domains to take out.
    """
    if folder.exists():
        return read_manifest(folder)
    start = resume(parent, {*leaving, *(domain.id for domain in arrivals)}) if parent else Start()
    roster = Roster(sites, study, number, arrivals, list(start.contributions))
    chosen, verdict = _CHOOSE[study.settings.method](roster, start)
    chosen, trust = gauge(roster, chosen)
    weights = pack_weights(chosen.adapter, chosen.classifier.prototypes, chosen.class_means)
    results = _score(roster, chosen)
    instead = "It did not judge the new network." if study.settings.drdn else "Its earlier statistics stand in."
    absences = (f"{explain(domain, code).cause} {instead}" for domain, code in roster.absent.items())
    manifest = Manifest(
        version=number,
        parent=start.version,
        study=study,
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        domains=results,
        verdict=verdict.model_copy(update={"reason": " ".join([verdict.reason, *absences])}),
        trust=trust,
    )
    _store(folder, manifest, weights, chosen)
    return manifest


def _score(roster: Roster, chosen: Candidate) -> tuple[DomainResult, ...]:
    """The `test` rows are scored only now, when nothing is left for them to steer."""
    scores = roster.ask(Score(classifier=chosen.classifier), Scores)
    return tuple(
        DomainResult(
            domain=domain,
            cases=each.cases,
            left_out=each.means.left_out,
            mean_rank=float(each.factors.mask.sum(axis=-1).mean()) if each.factors else None,
            confusion=scores[domain].confusion.tolist() if domain in scores else None,
            right_alone=scores[domain].right_alone if domain in scores and not roster.study.settings.drdn else None,
            absent=roster.absent.get(domain),
            epsilon=each.means.noise.epsilon if each.means.noise else None,
        )
        for domain, each in chosen.contributions.items()
    )


def _store(folder: Path, manifest: Manifest, weights: bytes, chosen: Candidate) -> None:
    federation = Federation(contributions=tuple(chosen.contributions.values()), space=chosen.space)
    with atomic_folder(folder) as version:
        write_atomically(version / WEIGHTS_FILE, weights)
        write_atomically(version / FEDERATION_FILE, wire.encode(federation))
        if chosen.decoder is not None:
            write_decoder(version, chosen.decoder)
        write_atomically(version / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())
