import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.drdn.tiny import learner_of, random_pixels, seeded, study_of
from wardround.model.drdn.blocks import LocalBlock, draw_weights, grid_places
from wardround.model.drdn.network import count_weights, empty_network, pack
from wardround.model.drdn.served import ServedNetwork, trained_head
from wardround.model.prototypes import Head
from wardround.protocol.study import Study

LAYERS = st.sampled_from(["every layer", "last layer"])


def test_the_default_sizes_are_the_papers():
    study = Study(name="s", kind="image", method="drdn")
    assert (study.drdn.depth, study.drdn.width, study.drdn.heads, study.backbone) == (6, 384, 12, "none")
    assert round(count_weights(empty_network(study)) / 1e6) == 11
    assert Study.model_validate_json(study.model_dump_json()) == study


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "dk-ddil", "drdn": {"depth": 2}}, "needs method"),
        ({"method": "dk-ddil", "backbone": "none"}, "without a backbone"),
        ({"backbone": "facebook/dinov2-small"}, "from scratch"),
        ({"recipe": {"epochs": 9}}, "under .drdn"),
        ({"size_px": 100}, "multiple of drdn.patch_px"),
        ({"drdn": {"patch_px": 2}}, "2 to 24 times"),
        ({"drdn": {"width": 100}}, "multiple of heads"),
        ({"drdn": {"width": 1200}}, "768"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        Study.model_validate({"name": "s", "kind": "image", "method": "drdn"} | settings)


@given(tasks=st.integers(1, 3), layers=LAYERS, seed=st.integers(0, 99))
def test_a_new_task_leaves_the_old_tokens_outputs_as_they_were(tasks, layers, seed):
    network = learner_of(study_of(task_tokens=layers), *([task] for task in range(tasks))).network
    pixels = random_pixels(3, seed=seed)
    patches = network.backbone.cut(pixels.flatten(0, 2))
    outputs, cosines = network.token_outputs(patches), network(pixels)
    network.add_task(seeded(seed))
    network.add_classes([7, 8], seeded(seed))
    network.tokens[-1].data *= 1000
    assert network.token_outputs(patches).shape == (2 if layers == "every layer" else 1, 3, tasks + 1, 16)
    torch.testing.assert_close(network.token_outputs(patches)[:, :, :tasks], outputs)
    torch.testing.assert_close(network(pixels)[:, :tasks], cosines)


def test_a_task_token_is_plain_attention_over_itself_and_the_patches():
    block = LocalBlock(16, 4)
    draw_weights(block, seeded())
    x, tokens = torch.randn(3, 9, 16, generator=seeded(1)), torch.randn(2, 16, generator=seeded(2))
    for task, token in enumerate(tokens):
        joined = torch.cat([token.expand(3, 1, 16), x], dim=1)
        expected = block.finish(joined, F.scaled_dot_product_attention(*block.project(joined)))[:, 0]
        torch.testing.assert_close(block.task_path(tokens, block.project(x))[:, task], expected)


def test_the_gate_moves_a_head_from_content_to_its_own_neighbour():
    block = LocalBlock(18, 9)
    draw_weights(block, seeded())
    x, places = torch.randn(2, 9, 18, generator=seeded(1)), grid_places(3)[None]
    block.gates.data.fill_(-99)
    torch.testing.assert_close(block.patch_path(x, block.project(x), places), block(x))
    block.gates.data.fill_(99)
    block.sharpness.data.fill_(99)
    # From the middle of 3 x 3 patches, head h reads patch h.
    neighbours = block.project(x)[2].diagonal(dim1=1, dim2=2).transpose(1, 2)[:, :, None]
    middle = block.patch_path(x, block.project(x), places)[:, 4:5]
    torch.testing.assert_close(middle, block.finish(x[:, 4:5], neighbours))


@given(st.lists(st.floats(-20, 20), min_size=2, max_size=2))
def test_the_layers_weights_sum_to_one(weights):
    backbone = empty_network(study_of()).backbone
    backbone.fusion.data = torch.tensor(weights)
    torch.testing.assert_close(backbone.fuse(torch.ones(2, 1, 1, 3)), torch.ones(1, 1, 3))


@given(inputs=st.integers(1, 2), views=st.sampled_from([1, 3]), layers=LAYERS, ids=st.permutations(range(5)))
def test_the_served_model_equals_the_training_model(inputs, views, layers, ids):
    study = study_of(["front", "side"][:inputs], task_tokens=layers)
    network, pixels = learner_of(study, ids[:3], ids[3:]).network, random_pixels(4, inputs, views)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=seeded())
    weights = pack(network)
    head = Head.from_message(trained_head(study, weights, torch.ones(5).long()).to_message())
    served = head.cosines(ServedNetwork(study, weights).embed(pixels))
    assert torch.equal(served[:, network.label_ids].argmax(dim=1), network(pixels).argmax(dim=1))
    torch.testing.assert_close(served[:, network.label_ids], network(pixels))
    assert served.abs().max() <= 1
    assert weights.backbone.size + weights.tokens.size + weights.heads.size == count_weights(network)
