"""Makes a hospital's own model for one of its offers: from the published version, and the cases in its folder."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from wardround.errors import InputError
from wardround.files import atomic_folder
from wardround.protocol.domains import DomainRef
from wardround.protocol.methods import method_of
from wardround.protocol.replies import Progress
from wardround.protocol.results import Manifest
from wardround_client import coordinator
from wardround_client.backbones import fetch_backbone, lend_backbone
from wardround_client.dataset.domain import open_domain
from wardround_client.history import history_of
from wardround_client.state import Offered, SiteState
from wardround_client.work.own_model import own_model
from wardround_client.work.worker import Worker


def make_own_model(
    site: SiteState, offered: Offered, folder: Path, on_progress: Callable[[Progress], None]
) -> Manifest:
    """Saves it in the new `folder`, whole or not at all, where only this user can read it. Nothing is sent."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError("folder_unusable", f"{folder} is there already.", "Name a new or empty folder with --to.")
    study = coordinator.fetch_study(site, offered.study)
    if method_of(study.settings).sends_network:
        cause = f"The study {offered.study} uses DRDN, which adds no noise that a model of the site's own could spare."
        raise InputError("method_unsupported", cause, "Ask the coordinator for the published version instead.")

    def report_reading(done: int, total: int) -> None:
        on_progress(Progress(activity="reading", done=done, total=total))

    with tempfile.TemporaryDirectory(dir=site.root) as scratch:
        published = Path(scratch) / "published"
        coordinator.download_published(site, offered.study, published)
        fetch_backbone(site, study, on_progress)
        domain = open_domain(
            offered.folder, study.settings, study.labels, site.cache, report_reading, history=history_of(site, offered)
        )
        # The plain hash of the cases stays out of the manifest.
        ref = DomainRef(site=site.membership().site, name=offered.name, digest=site.keyed(domain.digest)[0])
        embeddings = Worker(site.root, site.find_folder).embeddings_of(study, offered.name, domain, on_progress)
        made = own_model(embeddings, published, ref)
    if not site.is_offered(offered.study, offered.name):
        # It was withdrawn meanwhile, and this work has made new copies of its cases.
        site.delete_unused_copies()
    try:
        with atomic_folder(folder) as partial:
            made.write(partial)
            lend_backbone(site, study, partial)
    except OSError as error:
        cause = f"Cannot write the folder {folder}: {error.strerror}."
        raise InputError("folder_unusable", cause, "Name a new or empty folder with --to.") from None
    return made.manifest
