"""What a site does over the REST API, for `wardround site` and the demo alike."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from wardround.errors import MismatchError, WardroundError
from wardround.protocol.base import describe
from wardround.protocol.domains import DomainOffer
from wardround.protocol.enrolment import Enrolled, Enrolment, Invitation
from wardround.protocol.labels import Label
from wardround.protocol.study import Study
from wardround.protocol.tasks import StudyState
from wardround.protocol.versions import Versions
from wardround_cli.api import Api
from wardround_cli.bars import Bars
from wardround_cli.connection import route
from wardround_cli.terminal import note, say
from wardround_client.dataset.domain import Domain, open_domain
from wardround_client.site_state import Membership, NodeKey, Offered, SiteState

_PROBLEMS_SHOWN = 5


def join(site: SiteState, invitation_text: str) -> Membership:
    invitation, key = Invitation.from_text(invitation_text), NodeKey()
    site.prepare_to_join(invitation)
    enrolment = Enrolment(secret=invitation.secret, public_key_pem=key.public_pem, versions=Versions())
    try:
        with Api(invitation.url, "none-yet", site.ca_file) as api:
            enrolled = Enrolled.model_validate(api.post(route("sites"), enrolment.model_dump(mode="json")))
    except WardroundError as error:
        if error.code != "certificate_untrusted":
            raise
        remedy = "Have any proxy that inspects TLS pass this address through, or ask for a new invitation."
        raise WardroundError(error.code, error.cause, remedy) from None
    return site.join(invitation, key, enrolled)


def fetch_study(site: SiteState, name: str) -> StudyState:
    with _api(site) as api:
        view = api.get(route("studies", name.strip()))
    try:
        return StudyState.model_validate({field: view.get(field) for field in StudyState.model_fields})
    except ValidationError as error:
        cause = f"This release cannot read the study {name}: {describe(error.errors())}."
        raise MismatchError("protocol_mismatch", cause, "Install the coordinator's wardround release.") from None


def read_domain(site: SiteState, name: str, folder: Path, study: Study, labels: Sequence[Label]) -> Domain:
    """Reads the folder into the site's cache, and says what is used and what is left out."""
    with Bars("Data") as bars:
        domain = open_domain(folder.resolve(), study, labels, site.cache, partial(bars.advance_domain, name, "reading"))
    say(f"{name}: {len(domain.cases):,} cases are used, and {domain.left_out:,} left out.")
    for problem in domain.problems[:_PROBLEMS_SHOWN]:
        note(f"  {problem.located} {problem.remedy}")
    if len(domain.problems) > _PROBLEMS_SHOWN:
        note(f"  `wardround site check` lists all {len(domain.problems):,} problems.")
    return domain


def offer(site: SiteState, study: str, folder: Path, domain: DomainOffer) -> None:
    with _api(site) as api:
        api.request("PUT", route("studies", study, "domains", domain.name), json=domain.model_dump(mode="json"))
    site.record(Offered(study=study, folder=folder.resolve(), offer=domain))


def _api(site: SiteState) -> Api:
    membership = site.membership()
    return Api(membership.url, membership.token, site.ca_file)
