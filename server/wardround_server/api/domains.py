"""The domains that sites offer, and their withdrawal."""

from pydantic import Field

from wardround.errors import InputError
from wardround.protocol.base import Frozen, Name
from wardround.protocol.domains import DomainOffer
from wardround.protocol.views import DomainView, RoundView, Withdrawal
from wardround_server.api.access import Actor, Caller, NameInPath, TheCoordinator, allow, guarded_router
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
        return _view(domains.put(session, actor, row, site.name, offer), row, versions.held(session, row))


@router.get("/v1/studies/{study}/domains")
@allow("admin", "coordinator")
def list_domains(study: NameInPath, coordinator: TheCoordinator) -> list[DomainView]:
    with coordinator.database.reading() as session:
        held = versions.held(session, row := studies.get(session, study))
        return [_view(domain, row, held) for domain in domains.offered(session, study).values()]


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


def _withdraw(coordinator: Coordinator, actor: str, study: str, site: str, name: str | None) -> Withdrawal:
    with coordinator.database.writing() as session:
        ids, round_ = withdrawals.withdraw(session, actor, row := studies.get(session, study), site, name)
    coordinator.queue.wake()
    leftovers.sweep(coordinator.database, coordinator.state.models)
    # An offer has figures too, even one that made no file.
    coordinator.database.scrub()
    view = RoundView.model_validate(round_, from_attributes=True) if round_ else None
    return Withdrawal(domains=ids, round=view, note=_note(row, ", ".join(ids), round_))


def _note(study: StudyRow, names: str, round_: RoundRow | None) -> str:
    if round_:
        return f"Round {round_.number} publishes a version without {names}, and purges the last one that holds it."
    unpublished = "" if study.published_version else " The study has no published model."
    return f"No version at the coordinator holds {names} now.{unpublished}"


def _view(domain: DomainRow, study: StudyRow, held: dict[str, str]) -> DomainView:
    return DomainView(
        **domain.offer,
        id=domain.id,
        site=domain.site,
        offered_at=domain.offered_at,
        withdrawn_at=domain.withdrawn_at,
        state=domains.state_of(domain, study, held),
    )
