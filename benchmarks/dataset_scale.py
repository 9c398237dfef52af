"""Peak memory and time of `wardround site check` as a folder grows, with a cold and a warm cache.

python benchmarks/dataset_scale.py [CASES...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_folder(folder: Path, cases: int) -> None:
    """Random pictures of 16 px in ten classes, one patient each."""
    (folder / "images").mkdir(parents=True)
    (folder / "study.toml").write_text('name = "scale"\nkind = "image"\nsize_px = 16\n')
    random = np.random.default_rng(0)
    with (folder / "labels.csv").open("w") as sheet:
        sheet.write("path,label,patient\n")
        for index in range(cases):
            path = f"images/image-{index:07}.png"
            Image.fromarray(random.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(folder / path)
            sheet.write(f"{path},class {index % 10},patient-{index:07}\n")


def measure(folder: Path, state: Path) -> tuple[int, float, float, float]:
    """Usable cases, peak resident MiB, CPU seconds and wall seconds of one check in a new process."""
    command = [sys.executable, "-m", "wardround_cli", "site", "check", folder, "--state", state, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    peak_mib = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return report["usable"], peak_mib, usage.ru_utime + usage.ru_stime, time.perf_counter() - start


def main() -> None:
    print("| Usable cases | Cache | Peak MiB | CPU s | Wall s |\n|---|---|---|---|---|")
    for cases in map(int, sys.argv[1:] or [5_000, 50_000]):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "site")
            write_folder(folder, cases)
            for cache in ("cold", "warm"):
                usable, peak_mib, cpu_s, wall_s = measure(folder, Path(scratch, "state"))
                print(f"| {usable:,} | {cache} | {peak_mib:.0f} | {cpu_s:.1f} | {wall_s:.1f} |", flush=True)


if __name__ == "__main__":
    main()
