"""Finds a backbone's files, on the Hugging Face Hub or in a folder, and knows them by their hash.

Any folder with a study's hash will do for that study, so a site or a downloaded model can bring a copy of its own.
"""

import functools
import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import safetensors.torch
from pydantic import ValidationError

from wardround.errors import InputError, MismatchError
from wardround.model.device import best_device
from wardround.model.vit.encoder import Encoder
from wardround.model.vit.families import Json, is_from_transformers, read_encoder
from wardround.protocol.base import describe
from wardround.protocol.study import DEFAULT_BACKBONE, NO_BACKBONE, NO_BACKBONE_SHA256, Study

_CONFIG, _WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_FOLDER_REMEDY = (
    f"Check the name, or put the model's {_CONFIG}, {_WEIGHTS} and any {_PREPROCESSOR} in a folder, and name that "
    "in WARDROUND_BACKBONE. `wardround model download --with-backbone` saves them with a model."
)


@dataclass(frozen=True)
class _Release:
    commit: str
    sha256: str


# The backbones that wardround is tested with. Their bare names mean these files, wherever the Hub moves on to.
_RELEASES = {
    DEFAULT_BACKBONE: _Release(
        "bb70896cd6bffdd579c3d4f7284f39d0c4ab46c3", "20071053b54e8b1ebf4d7ab4c2c0c3dc93592bd00457d826471e431de81a419f"
    ),
    "facebook/dinov2-small": _Release(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", "a4ced963592a7f08baef7f166f3da65b7ac44f6940057b2f904495e9565769a7"
    ),
    "facebook/dinov2-base": _Release(
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415", "8e4518a73111c18b56a64978e49c5cb5404ab23d0deabd69924196c08249c4a1"
    ),
    "google/siglip-base-patch16-224": _Release(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", "ea971991884b8fe30062c969a6e10e342879b51c2538fb12d07dd321cfe379c5"
    ),
}

# The folders that `use_copy` has accepted, by hash.
_copies: dict[str, Path] = {}


def pin_backbone(study: Study) -> tuple[Study, str]:
    """A new study under the true name of its backbone, and that backbone's hash. One that cannot work is refused."""
    if study.backbone == NO_BACKBONE:
        return study, NO_BACKBONE_SHA256
    folder, sha256 = find_backbone(study.backbone), backbone_sha256(study.backbone)
    encoder = _load(folder, sha256)
    if not all(weight.isfinite().all() for weight in encoder.parameters()):
        raise _unreadable(folder, "some of its weights are not finite numbers")
    patch_px = encoder.shape.patch_px
    side, rest = divmod(study.size_px, patch_px)
    if rest or side < 2:
        raise InputError(
            "study_invalid",
            f"The backbone cuts pictures into patches of {patch_px} px, and size_px is {study.size_px}.",
            f"Set size_px to a multiple of {patch_px}, at least twice it, such as {max(side, 2) * patch_px}.",
        )
    return study.model_copy(update={"backbone": _true_name(study.backbone, folder, sha256)}), sha256


def _true_name(name: str, folder: Path, sha256: str) -> str:
    """A name under which another machine finds these same files on the Hub, or else the folder's."""
    if folder == Path(name):
        return name
    for known, release in _RELEASES.items():
        if release.sha256 == sha256:
            return known
    if os.environ.get("WARDROUND_BACKBONE"):
        return str(folder.absolute())
    # The Hub's cache names each folder after its commit.
    return f"{name.partition('@')[0]}@{folder.name}"


def find_backbone(name: str) -> Path:
    """The folder with the weights: `WARDROUND_BACKBONE` if set, else the folder `name`, else a download.

    On the Hub, `name` is a repository, which `@` and a revision may follow.
    """
    folder = _local_folder(name)
    if folder:
        return folder
    repository, revision = _on_the_hub(name)
    folder = _download(repository, revision, _CONFIG).parent
    _download(repository, folder.name, _WEIGHTS)
    return folder


def _on_the_hub(name: str) -> tuple[str, str]:
    """The repository and its revision."""
    repository, _, revision = name.partition("@")
    if revision:
        return repository, revision
    return repository, _RELEASES[name].commit if name in _RELEASES else "main"


def backbone_files(name: str) -> list[Path]:
    """Every file that decides what the backbone computes, downloaded if need be."""
    folder = find_backbone(name)
    if is_from_transformers(_read_json(folder / _CONFIG)) and not _local_folder(name):
        _download(name.partition("@")[0], folder.name, _PREPROCESSOR)
    return files_in(folder)


def files_in(folder: Path) -> list[Path]:
    files = [folder / _CONFIG, folder / _WEIGHTS]
    if is_from_transformers(_read_json(folder / _CONFIG)) and (folder / _PREPROCESSOR).is_file():
        return [*files, folder / _PREPROCESSOR]
    return files


def _local_folder(name: str) -> Path | None:
    """None if `name` is to be looked for on the Hub."""
    chosen = os.environ.get("WARDROUND_BACKBONE")
    folder = Path(chosen or name)
    with suppress(OSError):
        if (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file():
            return folder
    if chosen or folder.is_absolute():
        raise InputError("backbone_missing", f"{folder} holds no backbone.", _FOLDER_REMEDY)
    return None


def _hub() -> ModuleType:
    """The Hub's client, which is slow to import, and reads this variable then."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import huggingface_hub

    return huggingface_hub


def _cached(repository: str, revision: str, file: str) -> Path | None:
    # A name that the Hub would refuse is in no cache.
    with suppress(OSError, ValueError):
        cached = _hub().try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
    return None


def _download(repository: str, revision: str, file: str) -> Path:
    # The cache comes first, so that a machine behind a firewall never waits for the Hub.
    cached = _cached(repository, revision, file)
    if cached:
        return cached
    from wardround.rest.hub import route_hub_downloads

    huggingface_hub = _hub()
    try:
        route_hub_downloads()
        # A download would retry for many minutes where a firewall drops packets.
        address = huggingface_hub.hf_hub_url(repository, file, revision=revision)
        huggingface_hub.get_hf_file_metadata(address, timeout=10)
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        reason = error.cause.rstrip(".") if isinstance(error, InputError) else type(error).__name__
        cause = f"The backbone {repository} is no folder here, and its {file} cannot be downloaded ({reason})."
        raise InputError("backbone_missing", cause, _FOLDER_REMEDY) from error


def backbone_sha256(name: str) -> str:
    """The hash of all its files together, as `sha256sum FILES | sha256sum` gives it."""
    return _sha256_together(backbone_files(name))


def _sha256_together(files: list[Path]) -> str:
    listing = "".join(f"{_sha256(file)}  {file.name}\n" for file in files)
    return hashlib.sha256(listing.encode()).hexdigest()


def _sha256(file: Path) -> str:
    try:
        status = file.stat()
        return _remembered_sha256(file, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise _unreadable(file.parent, f"{file.name} cannot be opened ({error.strerror})") from error


@functools.cache
def _remembered_sha256(path: Path, size: int, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_backbone(name: str, sha256: str) -> None:
    """Downloads a study's backbone from the Hub if need be, and refuses any other."""
    if name != NO_BACKBONE:
        pinned_folder(name, sha256)


def pinned_folder(name: str, sha256: str) -> Path:
    """The folder with the study's backbone, which is downloaded from the Hub if this machine has none."""
    copy = _copies.get(sha256)
    if copy and holds_backbone(copy, sha256):
        return copy
    folder = find_backbone(name)
    if not _pins_only_weights(folder, sha256) and backbone_sha256(name) != sha256:
        raise MismatchError(
            "backbone_mismatch",
            f"The files in {folder} are not the study's backbone (SHA-256 {sha256[:12]}).",
            "Copy the coordinator's whole backbone folder here, and name it in WARDROUND_BACKBONE.",
        )
    return folder


def use_copy(folder: Path, sha256: str) -> bool:
    """Whether `folder` holds the backbone with this hash. If so, this process loads it from there."""
    if not holds_backbone(folder, sha256):
        return False
    _copies[sha256] = folder.absolute()
    return True


def is_at_hand(name: str, sha256: str) -> bool:
    """Whether the study's backbone can be loaded with no download."""
    try:
        folder = _local_folder(name)
    except InputError:
        return False
    if folder:
        return holds_backbone(folder, sha256)
    cached = _cached(*_on_the_hub(name), _CONFIG)
    return cached is not None and holds_backbone(cached.parent, sha256)


def holds_backbone(folder: Path, sha256: str) -> bool:
    """Whether the files in `folder` are there, and have this hash."""
    try:
        files = files_in(folder)
        return _pins_only_weights(folder, sha256) or _sha256_together(files) == sha256
    except InputError:
        return False


def _pins_only_weights(folder: Path, sha256: str) -> bool:
    """As the studies and models of the first release do."""
    return _sha256(folder / _WEIGHTS) == sha256


def load_backbone(name: str, sha256: str) -> Encoder:
    """The frozen encoder, on the best device. Callers share it, and must not change it."""
    return _load(pinned_folder(name, sha256), sha256).to(best_device())


@functools.lru_cache(maxsize=2)
def _load(folder: Path, sha256: str) -> Encoder:
    config = _read_json(folder / _CONFIG)
    try:
        weights = safetensors.torch.load_file(folder / _WEIGHTS)
        if not _pins_only_weights(folder, sha256):
            has_preprocessor = folder / _PREPROCESSOR in files_in(folder)
            return read_encoder(config, _read_json(folder / _PREPROCESSOR) if has_preprocessor else {}, weights)
        # Such a study was taught on what the first release assumed, so its answers rest on the same assumptions.
        if config.get("model_type") == "dinov2":
            return read_encoder(config | {"layer_norm_eps": 1e-6, "hidden_act": "gelu"}, _IMAGENET, weights)
        heads = config.get("model_args", {}).get("num_heads", weights["pos_embed"].shape[-1] // 64)
        return read_encoder(config | {"model_args": {"num_heads": heads}}, {}, weights)
    except ValidationError as error:
        raise _unreadable(folder, describe(error.errors())) from error
    except ValueError as error:
        raise _unreadable(folder, str(error)) from error
    except safetensors.SafetensorError as error:
        raise _unreadable(folder, f"{_WEIGHTS} is damaged") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise _unreadable(folder, "its weights and settings do not fit a supported kind") from error


def _read_json(file: Path) -> Json:
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(file.parent, f"{file.name} cannot be read as JSON") from error
    if not isinstance(settings, dict):
        raise _unreadable(file.parent, f"{file.name} holds no settings")
    return settings


def _unreadable(folder: Path, reason: str) -> InputError:
    return InputError(
        "backbone_missing",
        f"{folder} holds no backbone that wardround can use: {reason}.",
        "Use a plain timm ViT with a class token, or ViT, DINOv2, DINOv3, CLIP or SigLIP as transformers saves them.",
    )
