"""A site's client of the coordinator's REST API."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from wardround.errors import WardroundError
from wardround.protocol.enrolment import Address
from wardround_cli.api import Api
from wardround_client.authorities import trusted_pem
from wardround_client.failures import needing_room
from wardround_client.state import SiteState

_OF_THE_CONNECTION = ("certificate_untrusted", "coordinator_unreachable", "not_a_coordinator")


def site_api(site: SiteState) -> AbstractContextManager[Api]:
    membership = site.membership()
    return coordinator_api(membership, membership.token)


@contextmanager
def coordinator_api(coordinator: Address, token: str | None = None) -> Iterator[Api]:
    """Without a `token`, it is for a site that is joining."""
    with needing_room(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile(buffering=0) as authorities:
        authorities.write(trusted_pem(coordinator))
        api = Api(coordinator.url, token or "none-yet", Path(authorities.name))
    try:
        with api:
            yield api
    except WardroundError as error:
        if error.code not in _OF_THE_CONNECTION:
            raise
        remedy = f"`wardround site doctor{'' if token else ' INVITATION'}` finds the reason and says what to do."
        raise WardroundError(error.code, error.cause, remedy) from None
