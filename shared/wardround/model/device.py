"""Where the networks compute."""

import re

import torch

_KERNELS = re.compile(r"(sm|compute)_(\d+)[a-z]?")


def best_device() -> torch.device:
    """The GPU, if there is one that this build of torch can use, and else the processor."""
    return torch.device("cuda" if torch.cuda.is_available() and has_kernels_for_gpu() else "cpu")


def has_kernels_for_gpu() -> bool:
    """Torch calls a GPU available even when it is too old for the build, and fails at the first computation."""
    if torch.version.hip:
        return True
    major, minor = torch.cuda.get_device_capability()
    for kind, number in _KERNELS.findall(" ".join(torch.cuda.get_arch_list())):
        built_for = divmod(int(number), 10)
        # Machine code (sm) runs on later GPUs of its own generation, and portable code (compute) on all later ones.
        if built_for <= (major, minor) and (kind == "compute" or built_for[0] == major):
            return True
    return False
