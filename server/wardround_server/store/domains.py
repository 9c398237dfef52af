"""The domains that sites have offered to a study."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from wardround.errors import InputError
from wardround.protocol.domains import DomainOffer, DomainRef
from wardround_server.store import audit
from wardround_server.store.tables import DomainRow, StudyRow, now


def offered(session: Session, study: str) -> dict[str, DomainRow]:
    """By `site/name`, the earliest offer first."""
    rows = session.scalars(select(DomainRow).filter_by(study=study).order_by(DomainRow.offered_at))
    return {ref_of(row).id: row for row in rows}


def ref_of(domain: DomainRow) -> DomainRef:
    return DomainRef(site=domain.site, name=domain.name, digest=domain.offer["digest"])


def put(session: Session, actor: str, study: StudyRow, site: str, offer: DomainOffer) -> DomainRow:
    """Replaces an earlier offer of the same name."""
    if unknown := [label for label in offer.classes if label >= len(study.labels)]:
        raise InputError(
            "label_unknown",
            f"The study {study.name} has no label with the id {unknown[0]}.",
            "Run `wardround site add` again, which fetches the study's labels.",
        )
    content = offer.model_dump(mode="json")
    domain = session.merge(DomainRow(study=study.name, site=site, name=offer.name, offer=content, offered_at=now()))
    audit.record(session, actor, "domain.offer", study.name, domain=ref_of(domain).id, digest=offer.digest)
    return domain
