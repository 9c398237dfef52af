"""Takes domains out of a study.

One transaction purges every version that holds them, but for the one that the study builds on. That one is marked
in `StudyRow.leaving`, which every later round obeys, and is purged once the study has moved on from it.
"""

from collections.abc import Iterable

from sqlalchemy.orm import Session

from wardround.protocol.domains import PastWithdrawal
from wardround_server.refusals import NotFound
from wardround_server.store import audit, domains, publication, rounds, sites, studies, versions
from wardround_server.store.tables import DomainRow, RoundRow, StudyRow


def withdraw(
    session: Session, actor: str, study: StudyRow, site: str, name: str | None
) -> tuple[list[str], RoundRow | None]:
    """The domains' ids, and the round that makes a version without them if one is needed. Repeatable."""
    leaving = _named(session, study, site, name)
    for domain in leaving:
        domains.withdraw(session, actor, domain)
    ids = [domain.id for domain in leaving]
    for round_ in (*rounds.open_in(session, study, "arrival"), *rounds.open_in(session, study, "evaluation")):
        named = sorted(set(round_.domains).intersection(ids))
        if named:
            rounds.cancel(session, f"The withdrawal of {', '.join(named)}", round_)
    publication.purge_withdrawn(session, study, ids)
    return ids, _leave_model(session, actor, study, ids)


def confirm(session: Session, actor: str, name: str, made: Iterable[PastWithdrawal]) -> list[DomainRow]:
    """Carries out those of a site's withdrawals that this database has missed, and returns their domains."""
    site = sites.get(session, name)
    missed = []
    for withdrawal in made:
        domain = session.get(DomainRow, {"study": withdrawal.study, "site": name, "name": withdrawal.name})
        if domain is None or domain.withdrawn_at:
            continue
        # Only a restore can leave an offer here that the site has withdrawn and then made anew. Nothing else may be
        # decided by comparing two machines' clocks.
        if not withdrawal.offered_again or (site.unconfirmed and domain.offered_at < withdrawal.at):
            withdraw(session, actor, studies.get(session, domain.study), name, domain.name)
            missed.append(domain)
    if site.unconfirmed:
        site.unconfirmed = False
        audit.record(session, actor, "site.confirm", name)
    return missed


def _named(session: Session, study: StudyRow, site: str, name: str | None) -> list[DomainRow]:
    offered = domains.offered(session, study.name).values()
    found = [domain for domain in offered if domain.site == site and name in (None, domain.name)]
    if found:
        return found
    raise NotFound(
        "domain_not_found",
        f"No site {site} has offered {f'a domain {name}' if name else 'a domain'} to the study {study.name}.",
        f"`wardround study domains {study.name}` shows the names, at the coordinator.",
    )


def _leave_model(session: Session, actor: str, study: StudyRow, ids: list[str]) -> RoundRow | None:
    held = versions.held(session, study).keys()
    ids = [name for name in ids if name in held]
    if study.base_version is None or not ids:
        return None
    if not set(ids) <= set(study.leaving):
        study.leaving = sorted({*study.leaving, *ids})
        rounds.start_over(session, study, study.base_version)
    if held <= set(study.leaving):
        publication.abandon(session, study)
        return None
    for earlier in rounds.open_in(session, study, "withdrawal"):
        if set(ids) <= set(earlier.domains):
            return earlier
    return rounds.enqueue(session, actor, study, "withdrawal", ids)
