"""Downloaded models keep giving their answers."""

import pytest

import wardround
from tests.released.conftest import assert_same_answer, recorded, stored_model


@pytest.mark.parametrize("name", ["image", "volume", "masked"])
def test_a_downloaded_model_answers_as_it_did(release, name, tmp_path):
    model = wardround.load(stored_model(release, name, tmp_path))
    cases = release / "cases"
    for case in recorded(release, "predictions")[name]:
        mask = case["mask"] and cases / case["mask"]
        answer = model.predict(cases / case["file"], mask=mask, heat_map=True)
        assert_same_answer(answer.model_dump(mode="json"), case["answer"])
        assert answer.heat_map
