"""The domains that sites offer, and their withdrawal."""

from pydantic import Field
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Name
from wardround.protocol.domains import Confirmation, DomainOffer
from wardround.protocol.views import Confirmed, DomainView, RoundView, Withdrawal
from wardround_server.api.access import Actor, Caller, NameInPath, TheCoordinator, allow, guarded_router
from wardround_server.refusals import Forbidden
from wardround_server.service import Coordinator
from wardround_server.store import domains, leftovers, studies, versions, withdrawals
from wardround_server.store.tables import DomainRow, RoundRow, StudyRow

router = guarded_router("domains")


class NewWithdrawal(Frozen):
    site: Name
    domain: Name | None = Field(default=None, description="Without it, all of the site's domains in this study")


@router.put("/v1/studies/{study}/domains/{name}")
@allow("site")
def offer_domain(
    study: NameInPath, name: NameInPath, offer: DomainOffer, coordinator: TheCoordinator, site: Caller, actor: Actor
) -> DomainView:
    """Offering a name again replaces its digest. A round that has started keeps the one that it pinned."""
    if name != offer.name:
        cause = f"The path names the domain {name}, and the body names {offer.name}."
        raise InputError("request_invalid", cause, "Use one name in both.")
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        return _view(session, domains.put(session, actor, row, site.name, offer), row, versions.held(session, row))


@router.get("/v1/studies/{study}/domains")
@allow("admin", "coordinator")
def list_domains(study: NameInPath, coordinator: TheCoordinator) -> list[DomainView]:
    with coordinator.database.reading() as session:
        row = studies.get(session, study)
        held = versions.held(session, row)
        return [_view(session, domain, row, held) for domain in domains.offered(session, study).values()]


@router.delete("/v1/studies/{study}/domains/{name}", status_code=202)
@allow("site")
def withdraw_own_domain(
    study: NameInPath, name: NameInPath, coordinator: TheCoordinator, site: Caller, actor: Actor
) -> Withdrawal:
    """Takes the domain out of the model, and purges every version that holds it. Safe to repeat."""
    return _withdraw(coordinator, actor, study, site.name, name)


@router.post("/v1/studies/{study}/withdrawals", status_code=202)
@allow("admin", "coordinator")
def withdraw_site(study: NameInPath, body: NewWithdrawal, coordinator: TheCoordinator, actor: Actor) -> Withdrawal:
    """As a site's own withdrawal. The site may be offline or revoked."""
    return _withdraw(coordinator, actor, study, body.site, body.domain)


@router.post("/v1/sites/{name}/confirm")
@allow("admin", "coordinator", "site")
def confirm_site(
    name: NameInPath, body: Confirmation, coordinator: TheCoordinator, caller: Caller, actor: Actor
) -> Confirmed:
    """Says that the site has withdrawn these domains and no others. After a restore, rounds wait for this.

    A site sends it whenever it connects. A coordinator may send it for a site that cannot.
    """
    if caller.role == "site" and caller.name != name:
        raise Forbidden("role_forbidden", f"The token is that of the site {caller.name}.", "Use the site's own name.")
    with coordinator.database.writing() as session:
        missed = withdrawals.confirm(session, actor, name, body.withdrawals)
    if missed:
        _erase_withdrawn(coordinator)
    return Confirmed(missed=[f"{domain.study}/{domain.id}" for domain in missed])


def _withdraw(coordinator: Coordinator, actor: str, study: str, site: str, name: str | None) -> Withdrawal:
    with coordinator.database.writing() as session:
        row = studies.get(session, study)
        ids, round_ = withdrawals.withdraw(session, actor, row, site, name)
    _erase_withdrawn(coordinator)
    view = RoundView.model_validate(round_, from_attributes=True) if round_ else None
    return Withdrawal(domains=ids, round=view, note=_note(row, ", ".join(ids), round_))


def _erase_withdrawn(coordinator: Coordinator) -> None:
    coordinator.queue.wake()
    leftovers.delete_purged(coordinator.database, coordinator.state.models)
    # An offer has figures too, even one that made no file.
    coordinator.database.scrub()


def _note(study: StudyRow, names: str, round_: RoundRow | None) -> str:
    if round_:
        return f"Round {round_.number} publishes a version without {names}, and purges the last one that holds it."
    unpublished = "" if study.published_version else " The study has no published model."
    return f"No version at the coordinator holds {names} now.{unpublished}"


def _view(session: Session, domain: DomainRow, study: StudyRow, held: dict[str, str]) -> DomainView:
    return DomainView(
        **dict(domains.offer_of(domain)),
        id=domain.id,
        site=domain.site,
        offered_at=domain.offered_at,
        withdrawn_at=domain.withdrawn_at,
        state=domains.state_of(domain, study, held),
        obstacle=domains.obstacle_of(session, domain, study),
    )
