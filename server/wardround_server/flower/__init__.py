"""The coordinator's side of Flower: a SuperLink on loopback, the gateway to it, and the way to ask sites."""

import os

from wardround.processes import FLOWER_STAYS_QUIET

# Flower reads these as it is imported.
os.environ.update(FLOWER_STAYS_QUIET)
