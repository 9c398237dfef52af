"""The backbones that differ most from the plain ViT, from a study's first round to a heat map."""

import numpy as np
import pytest

from tests.method.saved_models import save_model
from tests.rounds.federation import simulation_of, write_site, write_study
from wardround.model.predictor import Predictor


@pytest.mark.parametrize("family", ["siglip with text", "dinov3"])
def test_a_study_is_taught_and_answers_with_a_heat_map(tmp_path, family):
    save_model(family, tmp_path / "backbone")
    site = tmp_path / "data" / "north"
    write_site(site, {"red": 25, "green": 25})
    write_study(site.parent, tmp_path / "backbone")
    (version,) = simulation_of(site.parent, tmp_path / "state", "trusting").run()
    assert version.manifest.domains[0].mean_rank >= 4
    predictor = Predictor(version.folder)
    for label in ("red", "green"):
        prediction = predictor.predict({"path": site / f"north-{label}-27.png"}, heat_map=True)
        assert prediction.classes[0].label == label
        assert np.shape(prediction.heat_map[0].heat) == (4, 4)
