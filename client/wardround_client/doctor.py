"""Whether a site can reach its coordinator, and its machine can do a round's work. Nothing is downloaded."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from wardround.errors import WardroundError
from wardround.model.device import has_kernels_for_gpu
from wardround.model.vit.backbone import load_backbone, pinned_folder
from wardround.protocol.enrolment import Invitation
from wardround.protocol.methods import method_of
from wardround.rest.diagnosis import Finding, check_connection, failed, passed
from wardround_client.backbones import has_backbone
from wardround_client.coordinator import trust_in
from wardround_client.state import SiteState

MIN_FREE_BYTES = 1 << 30
NVIDIA_DEVICE = Path("/dev/nvidiactl")


def examine(site: SiteState, invitation: Invitation | None = None) -> Iterator[Finding]:
    """With an `invitation`, which is not spent, the way that it names is tested in place of the site's own."""
    coordinator = invitation or site.membership()
    yield from check_connection(coordinator.url, trust_in(coordinator), None if invitation else site.membership().token)
    yield _check_disk(next(folder for folder in (site.root, *site.root.parents) if folder.exists()))
    yield _check_gpu()
    studies = [each.terms.study for each in site.offers() if each.terms]
    pretrained = [study for study in studies if method_of(study.settings).has_backbone]
    backbones = sorted({(study.settings.backbone, study.backbone_sha256) for study in pretrained})
    if not backbones:
        yield passed("backbone", "DRDN needs none." if studies else "None is needed until a study is approved.")
    for name, sha256 in backbones:
        yield _check_backbone(site, name, sha256)


def _check_disk(folder: Path) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        remedy = "Free some space, check the folder's owner, or name another folder with --state."
        return failed("disk", f"Cannot write to {folder}: {error.strerror}.", remedy)
    free = shutil.disk_usage(folder).free
    found = f"{folder} has {free / 2**30:,.1f} GiB free."
    if free < MIN_FREE_BYTES:
        return failed("disk", found, "Keep at least 1 GiB free. Between rounds, cache/ and embeddings/ may be deleted.")
    return passed("disk", found)


def _check_gpu() -> Finding:
    if torch.cuda.is_available():
        if not has_kernels_for_gpu():
            found = f"torch {torch.__version__} cannot use {torch.cuda.get_device_name()}, so the processor is used."
            return Finding("GPU", True, found, "To use the GPU, install a build of torch that supports it.")
        try:
            torch.ones(2, 2, device="cuda").matrix_power(2).cpu()
        except RuntimeError as error:
            remedy = "Free its memory or update its driver. To use the processor, set CUDA_VISIBLE_DEVICES to nothing."
            return failed("GPU", f"It cannot compute: {str(error).splitlines()[0]}", remedy)
        return passed("GPU", f"{torch.cuda.get_device_name()} is used.")
    if not NVIDIA_DEVICE.exists():
        return passed("GPU", "None is visible, so the processor is used. That works, more slowly.")
    remedy = "Update the driver, and check CUDA_VISIBLE_DEVICES." if torch.version.cuda else "Install torch for CUDA."
    return Finding("GPU", True, f"There is one, but torch {torch.__version__} cannot use it.", remedy)


def _check_backbone(site: SiteState, name: str, sha256: str) -> Finding:
    if not has_backbone(site, name, sha256):
        return passed("backbone", f"{name} is not on this machine yet. The next round fetches it from the coordinator.")
    try:
        load_backbone(name, sha256)
    except WardroundError as error:
        return failed("backbone", error.cause, error.remedy)
    return passed("backbone", f"{pinned_folder(name, sha256)} holds the study's backbone.")
