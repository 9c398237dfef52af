"""The domains that sites have offered to a study."""

import difflib
from collections.abc import Iterable, Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.protocol.domains import DomainOffer, DomainRef
from wardround.protocol.replies import FailureCode
from wardround.protocol.views import DomainState, Obstacle
from wardround_server.refusals import Conflict
from wardround_server.store import audit
from wardround_server.store.tables import DomainRow, SiteRow, StudyRow, now

# Kept in a stored offer, so that the site's next offer ends it.
_REFUSED = "refused"
_REFUSALS = ("domain_changed", "not_approved")


def offered(session: Session, study: str) -> dict[str, DomainRow]:
    """By `site/name`, the earliest offer first. Withdrawn domains are among them."""
    rows = session.scalars(select(DomainRow).filter_by(study=study).order_by(DomainRow.offered_at))
    return {row.id: row for row in rows}


def state_of(domain: DomainRow, study: StudyRow, held: Mapping[str, str]) -> DomainState:
    """`held` gives the digest of each domain in the study's model."""
    if domain.id in study.leaving:
        return "leaving"
    if domain.withdrawn_at:
        return "withdrawn"
    if domain.id in held:
        return "in_model" if held[domain.id] == domain.offer["digest"] else "changed"
    if domain.offer.get("validates"):
        return "validates"
    return "approved" if domain.offer["approved"] else "offered"


def offer_of(domain: DomainRow) -> DomainOffer:
    return DomainOffer.model_validate({name: value for name, value in domain.offer.items() if name != _REFUSED})


def obstacle_of(session: Session, domain: DomainRow, study: StudyRow) -> Obstacle | None:
    """As far as the coordinator knows: of a changed folder it hears only when a round asks for it."""
    offer = offer_of(domain)
    if domain.withdrawn_at:
        return None
    if session.get_one(SiteRow, domain.site).node_id is None:
        return "site_revoked"
    if offer.max_labels is not None and len(study.labels) > offer.max_labels:
        return "not_approved"
    return "budget_spent" if offer.answers_left == 0 else domain.offer.get(_REFUSED)


def note_answer(session: Session, study: str, asked: DomainRef, failure: FailureCode | None) -> None:
    """Keeps a domain's refusal until it answers again. Any other failure says nothing of its folder or approval."""
    domain = session.get_one(DomainRow, {"study": study, "site": asked.site, "name": asked.name})
    if domain.offer["digest"] == asked.digest and failure in (None, *_REFUSALS):
        _set_refusal(domain, failure)


def note_renaming(session: Session, study: str) -> None:
    """Each site has approved the labels by their names."""
    for domain in offered(session, study).values():
        if domain.offer["approved"]:
            _set_refusal(domain, "not_approved")


def _set_refusal(domain: DomainRow, refusal: str | None) -> None:
    if refusal != domain.offer.get(_REFUSED):
        domain.offer = offer_of(domain).model_dump(mode="json") | ({_REFUSED: refusal} if refusal else {})


def require_not_archived(study: StudyRow) -> None:
    if study.archived:
        cause = f"The study {study.name} is archived, and takes no more domains."
        raise Conflict(
            "study_archived", cause, f"Its coordinator can run `wardround study archive {study.name} --undo`."
        )


def put(session: Session, actor: str, study: StudyRow, site: str, offer: DomainOffer) -> DomainRow:
    """Replaces an earlier offer of the same name, a withdrawn one too. The same offer again only renews its limits."""
    require_not_archived(study)
    unknown = [label for label in offer.classes if label >= len(study.labels)]
    if unknown:
        raise InputError(
            "label_unknown",
            f"The study {study.name} has no label with the id {unknown[0]}.",
            "Run `wardround site add` again, which fetches the study's labels.",
        )
    content = offer.model_dump(mode="json")
    key = {"study": study.name, "site": site, "name": offer.name}
    earlier = session.get(DomainRow, key)
    limits = {"answers_left": offer.answers_left, "max_labels": offer.max_labels}
    if earlier and offer_of(earlier).model_copy(update=limits) == offer and not earlier.withdrawn_at:
        earlier.offer = content
        return earlier
    domain = session.merge(DomainRow(**key, offer=content, offered_at=now(), withdrawn_at=None))
    action = "domain.approve" if offer.approved else "domain.offer"
    audit.record(session, actor, action, study.name, domain=domain.id, digest=offer.digest, refreshes=offer.refreshes)
    return domain


def record_budgets(session: Session, study: str, answers_left: Mapping[DomainRef, int | None]) -> None:
    """Keeps what each domain has said of its budget in a round, unless it offers other cases by now."""
    known = offered(session, study)
    for ref, left in answers_left.items():
        domain = known[ref.id]
        if left is not None and domain.offer["digest"] == ref.digest:
            domain.offer = domain.offer | {"answers_left": left}


def withdraw(session: Session, actor: str, domain: DomainRow) -> None:
    """Only its name stays."""
    if not domain.withdrawn_at:
        domain.offer = DomainOffer(name=domain.name).model_dump(mode="json")
        domain.withdrawn_at = now()
        audit.record(session, actor, "domain.withdraw", domain.study, domain=domain.id)


def predates_key(session: Session, study: str, domain: DomainRef) -> bool:
    """Whether the domain's site has joined anew since it made the offer."""
    row = session.get_one(DomainRow, {"study": study, "site": domain.site, "name": domain.name})
    return row.offered_at < session.get_one(SiteRow, domain.site).enrolled_at


def ready(session: Session, study: str, ids: Iterable[str]) -> tuple[DomainRef, ...]:
    """What each domain now offers. Refuses one that cannot take part in a round."""
    known = offered(session, study)
    return tuple(_ready(session, _find(known, study, name)) for name in ids)


def _find(known: Mapping[str, DomainRow], study: str, name: str) -> DomainRow:
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.4)
    raise InputError(
        "domain_not_offered",
        f"No domain {name} has been offered to the study {study}."
        + (f" The nearest is {nearest[0]}." if nearest else ""),
        f"Name it as `wardround study domains {study}` shows it, or ask the site to run `wardround site add`.",
    )


def _ready(session: Session, domain: DomainRow) -> DomainRef:
    if domain.withdrawn_at:
        raise Conflict(
            "domain_withdrawn",
            f"The domain {domain.id} was withdrawn on {domain.withdrawn_at:%Y-%m-%d}.",
            "Only its site can offer it again, with `wardround site add` and `wardround site approve`.",
        )
    require_not_revoked(session, domain.study, domain.site)
    if not domain.offer["approved"]:
        raise Conflict(
            "not_approved",
            f"The site {domain.site} has offered the domain {domain.name}, and has not approved the study's terms.",
            "Ask it to run `wardround site approve`, then start the round again.",
        )
    if domain.offer.get("validates"):
        raise Conflict(
            "domain_only_validates",
            f"The site {domain.site} has offered the domain {domain.name} only to validate, and it teaches nothing.",
            f"To score a version there, run `wardround model evaluate {domain.study}`.",
        )
    return DomainRef(site=domain.site, name=domain.name, digest=domain.offer["digest"])


def require_not_revoked(session: Session, study: str, site: str) -> None:
    if session.get_one(SiteRow, site).node_id is None:
        raise Conflict(
            "site_revoked",
            f"The site {site} cannot take part, because it was revoked.",
            f"Send it a new invitation (`wardround invite {site}`), "
            f"or take it out of the study (`wardround study withdraw {study} {site}`).",
        )
