"""The default method's candidates: the earlier adapter with new statistics, and a merge of every domain's B."""

from dataclasses import replace

import numpy as np
import torch

from wardround.learning.merge import merge_b
from wardround.model.vit.adapter import ADAPTED_LAYERS, expand_factors, make_a
from wardround.model.vit.backbone import load_backbone
from wardround.protocol.replies import Factors, Means
from wardround.protocol.results import CandidateKind, Verdict
from wardround.protocol.tasks import Adapter, Embed, StudyState, TrainAdapter
from wardround_server.rounds.gate import hears_most, judge, screen
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.start import Start
from wardround_server.rounds.statistics import Candidate, Contributions, refresh


def choose(roster: Roster, start: Start) -> tuple[Candidate, Verdict]:
    published = start.published
    adapter = published.adapter if published and isinstance(published.adapter, Adapter) else _first(roster.study)
    if start.dropped:
        adapter = _merge(adapter, start.contributions, roster.study.settings.recipe.max_gain)
    statistics = refresh(roster, adapter, start.contributions, start.space)
    if not roster.arrivals:
        reason = "The remaining domains' B and statistics make the model."
        return statistics, Verdict(accepted=True, candidate="statistics", reason=reason)
    if refusal := screen(roster, statistics, "statistics"):
        return statistics, refusal
    candidates = _candidates(roster, adapter, statistics)
    if published and published.adapter.digest != adapter.digest:
        # A replaced B has left the adapter, so this round has not yet sent the published one.
        roster.ask(Embed(weights=published.adapter), Means, roster.earlier)
    verdict = judge(roster, published, candidates)
    return candidates[verdict.candidate], verdict


def _first(study: StudyState) -> Adapter:
    settings = study.settings
    shape = load_backbone(settings.backbone, study.backbone_sha256).shape
    a = make_a(shape, settings.recipe.max_rank, settings.seed)
    b = torch.zeros(shape.depth, ADAPTED_LAYERS, shape.width, a.shape[2])
    return Adapter(a=a.half().numpy(), b=b.half().numpy())


def _candidates(roster: Roster, adapter: Adapter, statistics: Candidate) -> dict[CandidateKind, Candidate]:
    recipe = roster.study.settings.recipe
    if not recipe.epochs or roster.private.issuperset(roster.arrivals):
        return {"statistics": statistics}
    contributions = dict(statistics.contributions)
    for domain, factors in roster.ask(TrainAdapter(classifier=statistics.classifier), Factors, roster.arrivals).items():
        contributions[domain] = contributions[domain].model_copy(update={"factors": factors})
    candidates: dict[CandidateKind, Candidate] = {"statistics": replace(statistics, contributions=contributions)}
    # Without held-out patients nobody could tell a good merge from a ruinous one. Each B waits for a later round.
    if statistics.losses and hears_most(roster, contributions):
        marked = {ref: each.model_copy(update={"merged": bool(each.factors)}) for ref, each in contributions.items()}
        merged = refresh(roster, _merge(adapter, marked, recipe.max_gain), marked, None)
        if hears_most(roster, contributions):
            candidates["merged"] = merged
    return candidates


def _merge(adapter: Adapter, contributions: Contributions, max_gain: float) -> Adapter:
    trained = [(each.factors, each.cases) for each in contributions.values() if each.factors and each.merged]
    if not trained:
        return Adapter(a=adapter.a, b=np.zeros_like(adapter.b))
    matrices = (expand_factors(*map(torch.tensor, (f.mask, f.u_columns, f.v_rows))) for f, _ in trained)
    merged = merge_b(matrices, [cases for _, cases in trained], max_gain)
    return Adapter(a=adapter.a, b=merged.half().numpy())
