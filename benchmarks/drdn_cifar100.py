"""DRDN on CIFAR-100 (Krizhevsky, 2009) in 10 steps of 10 classes. The paper reports an average accuracy of 77.19%."""

import argparse
import hashlib
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.drdn import add_options, report
from wardround.files import atomic_folder

STEPS = 10
_SIDE_PX = 32
# The paper does not give its order of classes.
_ORDER_SEED = 1993


def read_archive(archive: Path) -> tuple[list[str], dict[str, np.ndarray]]:
    """The class names, and by split the rows of a coarse label, a fine label and 3 x 32 x 32 pixels."""
    try:
        with tarfile.open(archive) as tar:
            files = {Path(each.name).name: tar.extractfile(each).read() for each in tar if each.isfile()}
        rows = {split: np.frombuffer(files[f"{split}.bin"], np.uint8) for split in ("train", "test")}
        names = files["fine_label_names.txt"].decode().split()
        return names, {split: each.reshape(-1, 2 + 3 * _SIDE_PX**2) for split, each in rows.items()}
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError):
        raise SystemExit(f"{archive} is missing, damaged, or not cifar-100-binary.tar.gz.") from None


def write_steps(archive: Path, state: Path) -> Path:
    """One labelled folder for each step, made once."""
    names, rows = read_archive(archive)
    folder = state / f"cifar100-{hashlib.sha256(archive.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        with atomic_folder(folder) as partial:
            order = np.random.RandomState(_ORDER_SEED).permutation(len(names))
            for step, classes in enumerate(np.split(order, STEPS), start=1):
                _write_step(partial / f"{step:02}-step", {int(label): names[label] for label in classes}, rows)
    return folder


def _write_step(folder: Path, names: dict[int, str], rows: dict[str, np.ndarray]) -> None:
    folder.mkdir()
    sheet = ["path,label,patient,split"]
    for split, each in rows.items():
        for index in np.flatnonzero(np.isin(each[:, 1], list(names))):
            name = f"{split}-{index}"
            pixels = each[index, 2:].reshape(3, _SIDE_PX, _SIDE_PX).transpose(1, 2, 0)
            Image.fromarray(pixels).save(folder / f"{name}.png")
            # One `val` row is too few to hold out, so all rows train. With none, an eighth would be held out.
            sheet.append(f"{name}.png,{names[each[index, 1]]},{name},{split if len(sheet) > 1 else 'val'}")
    (folder / "labels.csv").write_text("\n".join(sheet))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="cifar-100-binary.tar.gz, from the CIFAR page")
    parser.add_argument("--cpu", action="store_true", help="run without a GPU, for a smaller --study")
    add_options(parser, "cifar100-drdn.toml", ["drdn"])
    options = parser.parse_args()
    if not options.cpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU, and the paper's schedule is out of a CPU's reach. Give --cpu to try anyway.")
    report(write_steps(options.archive, options.state), options)


if __name__ == "__main__":
    main()
