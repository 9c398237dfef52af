"""The site's side of Flower: a node with outbound connections only, and the one app that it may run."""

import os

from wardround.processes import FLOWER_STAYS_QUIET

# Flower reads these as it is imported.
os.environ.update(FLOWER_STAYS_QUIET)
