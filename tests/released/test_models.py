"""Downloaded models keep giving their answers."""

import pytest

import wardround
from tests.released.conftest import PREDICTIONS, RELEASED, assert_same_answer, stored_model

CASES = RELEASED / "cases"


@pytest.mark.parametrize("name", ["image", "volume", "masked"])
def test_a_downloaded_model_answers_as_it_did(name, tmp_path):
    model = wardround.load(stored_model(name, tmp_path))
    for case in PREDICTIONS[name]:
        mask = case["mask"] and CASES / case["mask"]
        answer = model.predict(CASES / case["file"], mask=mask, heat_map=True)
        assert_same_answer(answer.model_dump(mode="json"), case["answer"])
        assert answer.heat_map
