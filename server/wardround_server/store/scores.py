"""Each domain's test score, before and after a round. Scores outlive a version's weights, but not a withdrawal."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session, defer

from wardround.protocol.counts import TOO_FEW
from wardround.protocol.results import DomainResult, Manifest
from wardround.protocol.views import Change, Score
from wardround_server.store.tables import RoundRow, StudyRow, VersionRow


def by_domain(manifest: Manifest) -> dict[str, Score]:
    scores = {result.domain.id: Score.of(result) for result in manifest.domains}
    return {domain: score for domain, score in scores.items() if score}


def changes(before: Manifest | None, after: Manifest, withdrawn: Collection[str]) -> list[Change]:
    """One for each domain of `after`. What `before` holds of the `withdrawn` domains is not shown."""
    earlier = {result.domain.id: result for result in before.domains} if before else {}
    return [
        _change(None if result.domain.id in withdrawn else earlier.get(result.domain.id), result)
        for result in after.domains
    ]


def forget(session: Session, study: StudyRow, ids: Collection[str]) -> None:
    for row in session.scalars(select(VersionRow).filter_by(study=study.name).options(defer(VersionRow.manifest))):
        row.scores = {domain: score for domain, score in row.scores.items() if domain not in ids}
        row.evaluations = {domain: sent for domain, sent in row.evaluations.items() if domain not in ids}
    for round_ in session.scalars(select(RoundRow).filter_by(study=study.name)):
        round_.changes = [change for change in round_.changes if change["domain"] not in ids]


def _change(earlier: DomainResult | None, result: DomainResult) -> Change:
    before = Score.of(earlier) if earlier else None
    after = Score.of(result)
    points = None
    note = None
    if after is None:
        note = result.why_unscored
    elif earlier is None:
        note = "new in this round"
    elif before is None:
        note = "not scored before"
    elif earlier.domain != result.domain or before.cases != after.cases:
        note = "its cases have changed"
    elif after.is_thin:
        note = TOO_FEW
    else:
        points = 100 * (after.share - before.share)
    return Change(domain=result.domain.id, before=before, after=after, points=points, note=note)
