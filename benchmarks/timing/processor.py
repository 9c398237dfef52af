"""Which processor a run had, and a way to make it look like an older one."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_FEATURES = ("avx2", "avx_vnni", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_int8")


def describe() -> str:
    found = torch.cpu.get_capabilities()
    features = " ".join(name for name in _FEATURES if found.get(name))
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{found['cpu_name']} ({features}), {len(os.sched_getaffinity(0))} core(s){gpu}"


def restart_with_avx2_alone() -> None:
    """Runs this command again, and exits. ONNX Runtime has no setting for it, so `avx2.c` hides the rest from all."""
    with TemporaryDirectory() as scratch:
        library = Path(scratch, "avx2.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("avx2.c")], check=True)
        command = [each for each in sys.orig_argv if each != "--avx2"]
        sys.exit(subprocess.run([sys.executable, *command[1:]], env=os.environ | {"LD_PRELOAD": library}).returncode)
