"""The steps of a round. A simulation and the service both run this, so benchmarks measure what ships."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from wardround.files import whole_folder, write_whole
from wardround.learning.merge import merge_b
from wardround.model.adapter import ADAPTED_LAYERS, expand_factors, make_a
from wardround.model.backbone import load_backbone
from wardround.model.version import MANIFEST_FILE, WEIGHTS_FILE, pack_weights, read_manifest, read_weights
from wardround.protocol import wire
from wardround.protocol.domains import DomainRef
from wardround.protocol.replies import Factors, Scores
from wardround.protocol.results import DomainResult, Manifest, Verdict
from wardround.protocol.tasks import Adapter, Classifier, Score, StudyState, Train
from wardround_server.rounds.contributions import FEDERATION_FILE, Federation, Space, read_federation
from wardround_server.rounds.failures import explain
from wardround_server.rounds.gate import Kind, Published, judge, screen
from wardround_server.rounds.gauge import gauge
from wardround_server.rounds.refresh import Candidate, Contributions, refresh
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.sites import Sites


@dataclass(frozen=True)
class _Start:
    """What a round builds on. It holds nothing of the domains that leave or that an arrival replaces."""

    adapter: Adapter
    contributions: Contributions
    version: int | None = None
    published: Published | None = None
    space: Space | None = None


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
    start = _resume(parent, {*leaving, *(domain.id for domain in arrivals)}) if parent else _begin(study)
    roster = Roster(sites, study, number, arrivals, list(start.contributions), start.adapter)
    chosen, verdict = _choose(roster, start)
    chosen, trust = gauge(roster, chosen)
    weights = pack_weights(chosen.adapter, chosen.classifier.prototypes, chosen.class_means)
    results = _score(roster, chosen)
    absences = (
        f"{explain(domain, code).cause} Its earlier statistics stand in." for domain, code in roster.absent.items()
    )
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


def _begin(study: StudyState) -> _Start:
    settings = study.settings
    shape = load_backbone(settings.backbone, study.backbone_sha256).shape
    a = make_a(shape, settings.recipe.max_rank, settings.seed)
    b = torch.zeros(shape.depth, ADAPTED_LAYERS, shape.width, a.shape[2])
    return _Start(Adapter(a=a.half().numpy(), b=b.half().numpy()), {})


def _resume(parent: Path, dropped: Collection[str]) -> _Start:
    manifest, federation = read_manifest(parent), read_federation(parent)
    adapter, prototypes = read_weights(parent, manifest)
    published = Published(adapter, Classifier(adapter=adapter.digest, prototypes=prototypes))
    kept = {each.domain: each for each in federation.contributions if each.domain.id not in dropped}
    if len(kept) == len(federation.contributions):
        return _Start(adapter, kept, manifest.version, published, federation.space)
    # The space and the adapter were made with the dropped domains too.
    remerged = _merge(adapter, kept, manifest.study.settings.recipe.max_gain)
    return _Start(remerged, kept, manifest.version, published)


def _choose(roster: Roster, start: _Start) -> tuple[Candidate, Verdict]:
    statistics = refresh(roster, start.adapter, start.contributions, start.space)
    if not roster.arrivals:
        reason = "The remaining domains' B and statistics make the model."
        return statistics, Verdict(accepted=True, candidate="statistics", reason=reason)
    if refusal := screen(roster, statistics):
        return statistics, refusal
    candidates = _candidates(roster, statistics)
    verdict = judge(roster, start.published, candidates)
    return candidates[verdict.candidate], verdict


def _candidates(roster: Roster, statistics: Candidate) -> dict[Kind, Candidate]:
    recipe = roster.study.settings.recipe
    if not recipe.epochs or roster.private.issuperset(roster.arrivals):
        return {"statistics": statistics}
    contributions = dict(statistics.contributions)
    for domain, factors in roster.ask(Train(classifier=statistics.classifier), Factors, roster.arrivals).items():
        contributions[domain] = contributions[domain].model_copy(update={"factors": factors})
    candidates: dict[Kind, Candidate] = {"statistics": replace(statistics, contributions=contributions)}
    # Without held-out patients nobody could tell a good merge from a ruinous one. Each B waits for a later round.
    if statistics.losses and _can_refresh(roster, contributions):
        marked = {ref: each.model_copy(update={"merged": bool(each.factors)}) for ref, each in contributions.items()}
        merged = refresh(roster, _merge(statistics.adapter, marked, recipe.max_gain), marked, None)
        if _can_refresh(roster, contributions):
            candidates["merged"] = merged
    return candidates


def _can_refresh(roster: Roster, contributions: Contributions) -> bool:
    """Absent and private domains cannot follow a new adapter, nor say that it harms them.

    So they must be a minority of every class.
    """
    totals = {False: torch.zeros(len(roster.study.labels)), True: torch.zeros(len(roster.study.labels))}
    for domain, each in contributions.items():
        totals[not roster.answers(domain)][: len(each.means.counts)] += torch.tensor(each.means.counts)
    return bool((totals[True] <= totals[False]).all())


def _merge(adapter: Adapter, contributions: Contributions, max_gain: float) -> Adapter:
    trained = [(each.factors, each.cases) for each in contributions.values() if each.factors and each.merged]
    if not trained:
        return Adapter(a=adapter.a, b=np.zeros_like(adapter.b))
    matrices = (expand_factors(*map(torch.tensor, (f.mask, f.u_columns, f.v_rows))) for f, _ in trained)
    merged = merge_b(matrices, [cases for _, cases in trained], max_gain)
    return Adapter(a=adapter.a, b=merged.half().numpy())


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
            right_alone=scores[domain].right_alone if domain in scores else None,
            absent=roster.absent.get(domain),
            epsilon=each.means.noise.epsilon if each.means.noise else None,
        )
        for domain, each in chosen.contributions.items()
    )


def _store(folder: Path, manifest: Manifest, weights: bytes, chosen: Candidate) -> None:
    federation = Federation(contributions=tuple(chosen.contributions.values()), space=chosen.space)
    with whole_folder(folder) as version:
        write_whole(version / WEIGHTS_FILE, weights)
        write_whole(version / FEDERATION_FILE, wire.encode(federation))
        write_whole(version / MANIFEST_FILE, manifest.model_dump_json(indent=2).encode())
