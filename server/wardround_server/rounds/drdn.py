"""DRDN's candidates: the arrivals train one network in turn, which then classifies by its heads or by prototypes."""

from dataclasses import replace

import numpy as np
import torch

from wardround.errors import RoundError
from wardround.model.drdn.packing import recipe_of
from wardround.model.drdn.served import trained_head
from wardround.protocol.replies import Means, TrainedNetwork
from wardround.protocol.results import CandidateKind, Verdict
from wardround.protocol.tasks import Embed, TrainNetwork
from wardround.protocol.whole_network import WholeNetwork
from wardround_server.rounds.contributions import Contribution
from wardround_server.rounds.failures import explain
from wardround_server.rounds.gate import best_first, hears_most, judge, screen
from wardround_server.rounds.roster import Roster
from wardround_server.rounds.start import Start
from wardround_server.rounds.statistics import (
    Candidate,
    Contributions,
    calibrated,
    pool,
    renew_means,
    require_two_classes,
    whiten,
)

_UNHEARD = (
    "Domains that did not answer hold most of some class, so nobody could say whether the new network has forgotten it."
)


def choose(roster: Roster, start: Start) -> tuple[Candidate, Verdict]:
    if not roster.arrivals or not set(start.dropped) <= set(roster.arrivals):
        cause = "A domain cannot be taken out of a network that has learnt from it."
        raise RoundError("rebuild_needed", cause, "Run `wardround model rebuild` without it.")
    if start.published:
        # The gate needs these embeddings, and the answers show whose exemplars can be replayed.
        roster.ask(Embed(weights=start.published.adapter), Means, roster.earlier)
    candidates = _candidates(roster, _teach(roster, start), start.contributions)
    # Both hold the same network, so harm by the better one is not to be dodged with the worse.
    chosen = candidates[kind := best_first(candidates)[0]]
    # The screen comes only now: a network that has not met an arrival's classes may be unable to tell them apart.
    verdict = screen(roster, chosen, kind) or judge(roster, start.published, {kind: chosen})
    if verdict.accepted and not hears_most(roster, chosen.contributions):
        return chosen, verdict.model_copy(update={"accepted": False, "reason": _UNHEARD})
    return chosen, verdict


def _teach(roster: Roster, start: Start) -> TrainedNetwork:
    """All the round's new classes make one task."""
    weights = start.published.adapter if start.published else None
    request = (
        TrainNetwork(weights=weights, decoder=start.decoder) if isinstance(weights, WholeNetwork) else TrainNetwork()
    )
    old_tasks, learnt = len(request.weights.tokens) if request.weights else 0, list(roster.earlier)
    for domain in roster.arrivals:
        replay = tuple(each for each in learnt if each.site == domain.site and roster.answers(each))
        taught = roster.ask(request.model_copy(update={"replay": replay}), TrainedNetwork, [domain])[domain]
        request = TrainNetwork(
            weights=taught.weights, decoder=taught.decoder, is_open=len(taught.weights.tokens) > old_tasks
        )
        learnt.append(domain)
    return taught


def _candidates(roster: Roster, taught: TrainedNetwork, known: Contributions) -> dict[CandidateKind, Candidate]:
    """Prototypes come first, which decides when nobody holds patients out. They need a mean for every class."""
    settings, weights = roster.study.settings, taught.weights
    fresh = renew_means(roster, weights, {})
    outdated = {domain: _outdated(each) for domain, each in known.items()}
    counts = require_two_classes(roster, {**outdated, **fresh})
    if not torch.equal(counts.nonzero().flatten(), torch.tensor(weights.classes).sort().values):
        raise explain(roster.arrivals[-1], "contribution_invalid")
    pooled, candidates = pool(roster, fresh), dict[CandidateKind, Candidate]()
    if recipe_of(settings).prototypes and pooled.counts[counts > 0].all():
        candidates["prototypes"] = whiten(roster, weights, fresh, None)
    candidates["heads"] = calibrated(roster, weights, trained_head(settings, weights, counts), pooled, fresh, None)
    return {
        kind: replace(each, contributions={**outdated, **each.contributions}, decoder=taught.decoder)
        for kind, each in candidates.items()
    }


def _outdated(contribution: Contribution) -> Contribution:
    """Means and distances under one network say nothing under the next, so only an absent domain's counts stand in."""
    means, histograms = contribution.means, contribution.histograms
    return Contribution(
        domain=contribution.domain,
        adapter=contribution.adapter,
        means=means.model_copy(update={"means": means.means[:, :0]}),
        histograms=histograms and histograms.model_copy(update={"distances": np.zeros_like(histograms.distances)}),
    )
