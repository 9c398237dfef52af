"""The coordinator image's health check: exits with 0 if the coordinator in this container is ready."""

import ssl

import httpx

from wardround.files import read_line
from wardround_server.state import StateFolder

state = StateFolder.find()
trust = ssl.create_default_context(cafile=state.ca_file)
httpx.get(f"{read_line(state.local_url_file)}/readyz", verify=trust, trust_env=False).raise_for_status()
