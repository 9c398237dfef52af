"""Tells the coordinator of withdrawals. Each is already in force at the site, and waits on disk until it is told."""

from collections.abc import Iterator

from filelock import FileLock

from wardround.errors import WardroundError
from wardround_cli.coordinator.connection import route
from wardround_cli.site.api import site_api
from wardround_client.consent.sent_messages import departure
from wardround_client.state import SiteState


def tell_withdrawals(site: SiteState) -> Iterator[str]:
    """What the coordinator says of each."""
    with FileLock(site.root / "withdrawals.lock"):
        for study, name in site.untold_withdrawals():
            news = _tell(site, study, name)
            site.note_told(study, name)
            yield f"The coordinator knows that {name} is withdrawn from {study}. {news}"


def _tell(site: SiteState, study: str, name: str) -> str:
    with site.ledger(writing=True) as ledger:
        # The tries of one withdrawal share an entry.
        line = f"withdrawal {study} {name} {site.withdrawn_at_ns(study, name)}"
        ledger.log(departure("withdrawal", {}, b"", study=study, domain=name), line)
    try:
        with site_api(site) as api:
            return str(api.request("DELETE", route("studies", study, "domains", name))["note"])
    except WardroundError as error:
        if error.code in ("domain_not_found", "study_not_found"):
            return "It has no record of that domain."
        raise
