"""What a site does over the REST API, for `wardround site` and the demo alike. Each body is logged, then sent."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from wardround.errors import MismatchError, WardroundError
from wardround.protocol.base import Frozen, describe
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Enrolled, Enrolment, Invitation
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions
from wardround_cli.bars import Bars
from wardround_cli.coordinator.connection import route
from wardround_cli.site.api import coordinator_api, site_api
from wardround_cli.site.withdrawals import tell_withdrawals
from wardround_cli.terminal import note, say
from wardround_client.consent import proposal as consent
from wardround_client.consent.policy import Policy
from wardround_client.consent.sent_messages import departure
from wardround_client.dataset.domain import Domain, open_domain
from wardround_client.state import Membership, NodeKey, Offered, SiteState

_PROBLEMS_SHOWN = 5


def join(site: SiteState, invitation: Invitation) -> Membership:
    key = NodeKey()
    site.prepare_to_join(invitation)
    enrolment = Enrolment(secret=invitation.secret, public_key_pem=key.public_pem, versions=Versions())
    body = _logged(site, "enrolment", enrolment)
    with coordinator_api(invitation) as api:
        enrolled = Enrolled.model_validate(api.request("POST", route("sites"), **body))
    return site.join(invitation, key, enrolled)


def fetch_study(site: SiteState, name: str) -> StudyState:
    with site_api(site) as api:
        view = api.get(route("studies", name.strip()))
    try:
        return StudyState.model_validate({field: view.get(field) for field in StudyState.model_fields})
    except ValidationError as error:
        cause = f"This release cannot read the study {name}: {describe(error.errors())}."
        raise MismatchError("protocol_mismatch", cause, "Install the coordinator's wardround release.") from None


def read_domain(
    site: SiteState, name: str, folder: Path, study: Study, labels: Sequence[Label], policy: Policy
) -> Domain:
    """Reads the folder into the site's cache, and says what is used and what is left out."""
    with Bars("Data") as bars:
        report = partial(bars.advance_domain, name, "reading")
        domain = open_domain(folder.resolve(), study, labels, site.cache, report, policy.exact_minimum)
    say(f"{name}: {len(domain.cases):,} cases are used, and {domain.left_out:,} left out.")
    for problem in domain.problems[:_PROBLEMS_SHOWN]:
        note(f"  {problem.located} {problem.remedy}")
    if len(domain.problems) > _PROBLEMS_SHOWN:
        note(f"  `wardround site check` lists all {len(domain.problems):,} problems.")
    return domain


def offer(site: SiteState, study: str, name: str, folder: Path, domain: Domain) -> Offered:
    """An approval lasts while the cases are the same. Without one, only the name is sent."""
    # Told later, an earlier withdrawal would take this offer back.
    for news in tell_withdrawals(site):
        say(news)
    earlier = site.offered(study, name)
    terms = earlier.terms if earlier and earlier.terms and earlier.terms.cases_sha256 == domain.digest else None
    offered = Offered(
        study=study,
        name=name,
        folder=folder.resolve(),
        pixels=domain.cache.directory.name,
        policy=earlier.policy if earlier else None,
        terms=terms,
    )
    site.record(offered)
    if earlier:
        site.delete_unused_pixels(earlier)
    if not terms:
        site.delete_embeddings(study, name)
    send_offer(site, study, terms.offer(name) if terms else DomainOffer(name=name))
    return offered


def approve(site: SiteState, proposal: consent.Proposal) -> None:
    consent.approve(site, proposal)
    try:
        send_offer(site, proposal.offered.study, proposal.terms.offer(proposal.offered.name))
    except WardroundError as error:
        remedy = f"{error.remedy} The approval stands: run `wardround site approve` again to tell the coordinator."
        raise WardroundError(error.code, error.cause, remedy) from None


def send_offer(site: SiteState, study: str, domain: DomainOffer) -> None:
    body = _logged(site, "offer", domain, study=study, domain=domain.name)
    with site_api(site) as api:
        api.request("PUT", route("studies", study, "domains", domain.name), **body)


def _logged(site: SiteState, step: str, message: Frozen, **address: str) -> dict[str, Any]:
    """The options of a request that carries exactly the bytes which the log describes."""
    content = message.model_dump_json(exclude_defaults=isinstance(message, DomainOffer)).encode()
    with site.ledger(writing=True) as ledger:
        ledger.log(departure(step, json.loads(content), content, **address))
    return {"content": content, "headers": {"Content-Type": "application/json"}}
