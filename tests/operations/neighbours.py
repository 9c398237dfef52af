from contextlib import contextmanager

from tests.server.harness import InProcessLink, Running
from wardround_server.service import Coordinator


@contextmanager
def another_process(client):
    """A second coordinator on the same state. It shares no lock, connection or model with the first."""
    link = InProcessLink(client.link.site_states)
    link.folders = client.link.folders
    service = Coordinator(client.service.state, link, client.service.public_url)
    with service.running(), Running(service) as other:
        yield other
