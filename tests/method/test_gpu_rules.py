"""What CUDA needs of us, as far as a processor can show it."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.drdn.tiny import learner_of, random_pixels, seeded, study_of
from tests.method.saved_models import load, pictures, save_model
from wardround.model.device import best_device
from wardround.model.vit.pooling import pool


class InnerSizes(TorchDispatchMode):
    """Notes the inner size of every batched product. On CUDA, torch compiles a kernel for those where it is 1."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.overloadpacket is torch.ops.aten.bmm:
            self.found.add(arguments[0].shape[2])
        return operator(*arguments, **(keywords or {}))


@contextmanager
def needing_no_compiler():
    """With attention as plain products, which is what a GPU without a fused kernel runs."""
    with sdpa_kernel(SDPBackend.MATH), InnerSizes() as sizes:
        yield
    assert min(sizes.found) > 1


def test_the_check_sees_a_product_whose_gradient_has_an_inner_size_of_one():
    patches = torch.ones(2, 5, 8, requires_grad=True)
    with pytest.raises(AssertionError), needing_no_compiler():
        (torch.ones(2, 1, 5) @ patches).sum().backward()


@pytest.mark.parametrize("family", ["vit", "dinov3", "siglip"])
@pytest.mark.parametrize("rank", [1, 4])
def test_an_adapters_gradient_needs_no_compiler(tmp_path, family, rank):
    save_model(family, tmp_path)
    encoder, kept = load(tmp_path), torch.arange(8).expand(3, -1)
    a, b = torch.ones(4, 2, rank, 32, requires_grad=True), torch.zeros(4, 4, 32, rank, requires_grad=True)
    with needing_no_compiler():
        pool(encoder(pictures(32), a, b, kept)).sum().backward()


@pytest.mark.parametrize("tasks", [[[0, 1]], [[0, 1], [2, 3]]], ids=["one task", "two tasks"])
def test_drdns_gradient_needs_no_compiler(tasks):
    """Of its four patches, reconstruction sees only one."""
    learner = learner_of(study_of(), *tasks)
    with needing_no_compiler():
        terms = learner(random_pixels(4), torch.arange(4) % 2, torch.zeros(2 * len(tasks)), seeded())
        sum(terms.values()).backward()


@pytest.mark.parametrize(
    ("capability", "built_for", "device"),
    [
        ((6, 1), ["sm_75", "sm_80", "sm_90", "compute_90"], "cpu"),
        ((7, 0), ["sm_75", "sm_80"], "cpu"),
        ((7, 5), ["sm_75", "sm_80"], "cuda"),
        ((8, 9), ["sm_75", "sm_80"], "cuda"),
        ((12, 0), ["sm_75", "sm_90"], "cpu"),
        ((12, 0), ["sm_75", "compute_90"], "cuda"),
        ((12, 1), ["sm_100a", "sm_120"], "cuda"),
    ],
)
def test_a_gpu_is_chosen_only_if_the_build_has_kernels_for_it(monkeypatch, capability, built_for, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    assert best_device().type == device
