import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.drdn.tiny import learner_of, random_pixels, seeded, study_of
from wardround.learning.drdn.learner import choose_masks, distillation, diversity, reconstruction
from wardround.learning.drdn.lessons import Lessons, choose_exemplars, distort, rank_cases
from wardround.learning.drdn.training import DrdnTraining
from wardround.model.drdn.network import pack

LABELS = torch.tensor([0, 1, 2, 3] * 5)


def terms_of(learner):
    classes = len(learner.network.label_ids)
    return learner(random_pixels(8), torch.arange(8) % classes, torch.zeros(classes), seeded())


def reached_by(loss, learner):
    loss.backward()
    parts = {"fusion": "network.backbone.fusion", "backbone": "network.backbone.", "decoder": "decoder."}
    parts |= {"auxiliary": "auxiliary.", "teacher": "teacher."}
    return {
        next((part for part, prefix in parts.items() if name.startswith(prefix)), name.removeprefix("network."))
        for name, weight in learner.named_parameters()
        if weight.grad is not None and weight.grad.any()
    }


def training_of(learner):
    pixels = random_pixels(len(LABELS))
    return DrdnTraining(learner, Lessons(lambda rows: pixels[rows], LABELS, torch.arange(8), True), 3, pixels.device)


def finished(training):
    while training.done < training.steps:
        training.step()
    return pack(training.learner.network)


@pytest.mark.parametrize(
    ("loss", "reached"),
    [
        ("classification", {"backbone", "fusion", "tokens.1", "heads.1"}),
        ("reconstruction", {"backbone", "decoder"}),
        # Only old tokens give the old classes' scores, and they are frozen.
        ("distillation", {"backbone", "fusion"}),
        ("diversity", {"backbone", "tokens.1", "auxiliary"}),
    ],
)
def test_each_loss_reaches_only_its_own_weights(loss, reached):
    learner = learner_of(study_of(), [0, 1], [2, 3])
    learner.network.backbone.positions.data += torch.randn(4, 16, generator=seeded())
    assert reached_by(terms_of(learner)[loss], learner) == reached


def test_the_first_task_has_no_teacher_and_no_old_class():
    assert set(terms_of(learner_of(study_of(), [0, 1]))) == {"classification", "reconstruction"}


def test_with_no_new_class_only_the_backbone_learns():
    learner = learner_of(study_of(), [0, 1], [1])
    terms = terms_of(learner)
    assert (len(learner.network.tokens), "diversity" in terms, "distillation" in terms) == (1, False, True)
    assert reached_by(sum(terms.values()), learner) == {"backbone", "fusion", "decoder"}


def test_reconstruction_cannot_see_the_masked_patches():
    backbone = learner_of(study_of(patch_px=8), [0]).network.backbone
    patches = backbone.cut(random_pixels(2).flatten(0, 2)).requires_grad_()
    visible, masked = choose_masks(2, 16, 0.75, seeded())
    backbone.encode(patches, visible).square().sum().backward()
    seen = patches.grad.any(dim=2)
    assert (masked.shape[1], seen.gather(1, visible).all(), seen.gather(1, masked).any()) == (12, True, False)


def test_the_losses_have_the_values_that_one_gets_by_hand():
    patches = torch.tensor([[1.0, 5.0], [7.0, 7.0]])
    assert reconstruction(torch.tensor([[-1.0, 1.0], [0.0, 2.0]]), patches) == pytest.approx(1, abs=1e-4)
    # At temperature 2 the teacher says 3 to 1, and the student is undecided between the same two classes.
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    assert distillation(torch.tensor([[1.0, 1, 9]]), torch.tensor([[math.log(9), 0]])) == pytest.approx(expected)
    sure = torch.tensor([[[99.0, 0, 0], [99, 0, 0], [0, 0, 99]], [[0.0, 0, 0]] * 3])
    assert diversity(sure, torch.tensor([0, 1, 3]), old_classes=2) == pytest.approx(math.log(3) / 2)


def test_training_moves_the_backbone_and_no_old_token_or_head():
    learner = learner_of(study_of(epochs=2), [0, 1], [2, 3])
    before, after = pack(learner.network), finished(training_of(learner))
    assert (before.tokens == after.tokens).all(axis=(1, 2)).tolist() == [True, False]
    assert (before.heads == after.heads).all(axis=1).tolist() == [True, True, False, False]
    assert (before.backbone != after.backbone).mean() > 0.9


@pytest.mark.parametrize(("stop", "reconstruction_weight"), [(1, 1), (5, 1), (3, 0)])
def test_a_resumed_training_ends_with_the_same_network(stop, reconstruction_weight):
    study = study_of(epochs=2, distortion=0.5, reconstruction_weight=reconstruction_weight)
    stopped, resumed = (training_of(learner_of(study, [0, 1], [2, 3])) for _ in range(2))
    for _ in range(stop):
        stopped.step()
    resumed.restore(safetensors.torch.load(safetensors.torch.save(stopped.state())))
    assert (resumed.done, resumed.steps) == (stop, 6)
    assert finished(resumed).digest == finished(stopped).digest


def test_a_batch_that_runs_out_of_memory_is_halved_and_teaches_the_same(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    study, sizes = study_of(patch_px=8, distortion=0.5), []
    whole, halved = (training_of(learner_of(study, [0, 1], [2, 3])) for _ in range(2))

    def with_little_room(learner, arguments, terms):
        """Fails late, when masks have been drawn, and once more after a part's gradient has been added."""
        sizes.append(len(arguments[0]))
        if sizes[-1] > 4 or sizes[-2:] == [4, 4]:
            raise torch.OutOfMemoryError

    halved.learner.register_forward_hook(with_little_room)
    whole.step()
    halved.step()
    assert sizes == [10, 8, 4, 4, 2, 2, 2, 2, 2]
    for expected, found in zip(whole.learner.parameters(), halved.learner.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-6, rtol=1e-4)
    assert whole.learner.decoder.pixels.weight.grad.abs().max() > 1e-4
    assert torch.equal(halved._generator.get_state(), whole._generator.get_state())


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=40), st.integers(0, 30))
def test_the_buffer_has_equal_shares_of_distinct_patients_and_only_shrinks(cases, capacity):
    labels, patients = torch.tensor(cases).T
    ranks = rank_cases(labels, patients, torch.rand(len(cases), generator=seeded()))
    chosen, share = choose_exemplars(labels, ranks, capacity), capacity // len(labels.unique())
    assert len(set(chosen.tolist())) == len(chosen) <= capacity
    assert set(choose_exemplars(labels, ranks, capacity // 2).tolist()) <= set(chosen.tolist())
    for label in labels.unique():
        kept, everyone = patients[chosen][labels[chosen] == label], patients[labels == label]
        assert len(kept) == min(share, len(everyone))
        assert len(kept.unique()) == min(share, len(everyone.unique()))


@given(st.floats(0, 1))
def test_a_distorted_picture_is_still_a_picture(strength):
    pictures = random_pixels(3).flatten(0, 2).float()
    distorted = distort(pictures, strength, seeded())
    assert distorted.shape == pictures.shape and 0 <= distorted.min() <= distorted.max() <= 255
    assert torch.equal(distort(pictures, 0, seeded()), pictures)
