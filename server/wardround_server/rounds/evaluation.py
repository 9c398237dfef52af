"""A round that makes no version. It has a finished one judged on `test` rows, also where nobody taught it."""

from collections.abc import Sequence
from pathlib import Path

from wardround.model.version import read_manifest, read_model
from wardround.protocol.domains import DomainRef
from wardround.protocol.evaluations import DomainEvaluation, Evaluated
from wardround.protocol.replies import Evaluation
from wardround.protocol.results import DomainResult
from wardround.protocol.tasks import Classifier, Evaluate, StudyState
from wardround_server.rounds.failures import explain
from wardround_server.rounds.roster import Roster, Sites


def evaluate(study: StudyState, number: int, domains: Sequence[DomainRef], sites: Sites, version: Path) -> Evaluated:
    """Asks the `domains` about the version in this folder. It fails only if none of them answers."""
    manifest = read_manifest(version)
    weights, prototypes, familiar = read_model(version, manifest)
    points = manifest.trust.operating_points
    request = Evaluate(
        weights=weights,
        classifier=Classifier(adapter=weights.digest, prototypes=prototypes),
        familiar=familiar,
        thresholds={point.label_id: point.threshold for point in points if point.threshold is not None},
        min_probabilities=manifest.trust.min_probabilities,
    )
    roster = Roster(sites, study, number, (), domains)
    replies = roster.ask(lambda domain: request, Evaluation, domains)
    absences = [explain(domain, code) for domain, code in roster.absent.items()]
    if not replies:
        raise absences[0]
    taught = {result.domain for result in manifest.domains}
    kept = [_kept(domain, number, reply, domain in taught) for domain, reply in replies.items()]
    return Evaluated(domains=kept, absences=[each.cause for each in absences])


def _kept(domain: DomainRef, number: int, reply: Evaluation, has_taught: bool) -> DomainEvaluation:
    facts = {"cases": 0, "left_out": reply.cohort.left_out, "mean_rank": None, "policy": reply.policy}
    external = None if has_taught else DomainResult.of(reply.scores, domain=domain, **facts)
    return DomainEvaluation(
        domain=domain, round=number, sent=reply.model_copy(update={"scores": None}), external=external
    )
