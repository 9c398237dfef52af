"""A site's backbones. One that this machine lacks comes from the coordinator, never from the internet."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from wardround.errors import WardroundError
from wardround.files import PARTIAL
from wardround.model.vit.backbone import is_at_hand, use_copy
from wardround.protocol.replies import Progress
from wardround.protocol.study import BACKBONE_FOLDER, NO_BACKBONE
from wardround.protocol.tasks import StudyState
from wardround_client import coordinator
from wardround_client.failures import needing_room
from wardround_client.state import SiteState

log = logging.getLogger(__name__)


def has_backbone(site: SiteState, name: str, sha256: str) -> bool:
    """Whether this process can now load it, from the state folder or from elsewhere on this machine."""
    return use_copy(site.backbones / sha256, sha256) or is_at_hand(name, sha256)


def fetch_backbone(site: SiteState, study: StudyState, on_progress: Callable[[Progress], None]) -> None:
    """Returns once the study's backbone can be loaded. Its progress is in MiB."""
    name, sha256 = study.settings.backbone, study.backbone_sha256
    if name == NO_BACKBONE or has_backbone(site, name, sha256):
        return

    def report(done: int, total: int) -> None:
        on_progress(Progress(activity="downloading", done=done >> 20, total=total >> 20))

    folder = site.backbones / sha256
    with needing_room(folder), FileLock(site.backbones / "download.lock"):
        # Another command may have fetched it during the wait for the lock.
        if use_copy(folder, sha256):
            return
        for leftover in [*site.backbones.glob(sha256), *site.backbones.glob(f"{PARTIAL}*")]:
            shutil.rmtree(leftover)
        log.info("Fetching the backbone of %s from the coordinator.", study.settings.name)
        try:
            coordinator.download_backbone(site, study, folder, report)
        except WardroundError as error:
            if error.code == "backbone_mismatch":
                raise
            raise WardroundError(
                "backbone_missing", f"The backbone did not arrive. {error.cause}", error.remedy
            ) from None
    use_copy(folder, sha256)


def lend_backbone(site: SiteState, study: StudyState, model: Path) -> None:
    """Copies a fetched backbone into the folder of a `model`, since `predict` looks in no site's state."""
    fetched = site.backbones / study.backbone_sha256
    if fetched.exists():
        shutil.copytree(fetched, model / BACKBONE_FOLDER)
