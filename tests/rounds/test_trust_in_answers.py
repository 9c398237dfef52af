import base64
import io

import numpy as np
import pytest
from PIL import Image

from tests.rounds.federation import Altered, offline, write_site, write_study
from wardround.errors import RoundError
from wardround.model.predictor import Predictor
from wardround.protocol.replies import Histograms


@pytest.fixture(scope="module")
def data(tmp_path_factory, tiny_backbone):
    """Grey looks like blue."""
    folder = tmp_path_factory.mktemp("data")
    write_site(folder / "a", {"red": 20, "blue": 20})
    write_site(folder / "b", {"red": 10, "blue": 120, "grey": 120}, looks={"grey": "blue"})
    write_study(folder, tiny_backbone, epochs=0)
    return folder


@pytest.fixture(scope="module")
def predictors(simulation):
    return [Predictor(version.folder) for version in simulation.run()]


def test_the_set_holds_classes_that_cannot_be_told_apart_and_no_other(data, predictors):
    red, blue = (predictors[1].predict({"path": data / "a" / f"a-{name}-22.png"}) for name in ("red", "blue"))
    assert (red.label_set, set(blue.label_set), red.warnings) == (("red",), {"blue", "grey"}, ())


def test_without_held_out_patients_no_class_is_ruled_out_and_the_answer_says_why(data, predictors):
    prediction = predictors[0].predict({"path": data / "a" / "a-red-22.png"})
    assert prediction.label_set == ("red", "blue")
    assert "not calibrated" in prediction.warnings[0]


def test_patients_and_sites_are_counted_and_an_offline_site_still_stands_behind_its_classes(
    data, simulation, predictors
):
    *_, version = simulation.run(
        offline(simulation.sites, lambda task: (task.round, task.domain.name) == (2, "a")), "x"
    )
    for predictor in (predictors[1], Predictor(version.folder)):
        classes = predictor.predict({"path": data / "a" / "a-red-22.png"}).classes
        assert {each.label: each.sites for each in classes} == {"red": 2, "blue": 2, "grey": 1}
        assert sum(each.patients for each in classes) == 290 - predictor.manifest.trust.held_out_cases


def test_an_unfamiliar_image_gets_no_label(predictors, tmp_path):
    Image.fromarray(np.uint8(255 * (np.indices((32, 32)).sum(axis=0) % 2))).save(tmp_path / "checks.png")
    for prediction in (each.predict({"path": tmp_path / "checks.png"}) for each in predictors):
        assert (prediction.label, prediction.unfamiliar, prediction.label_set) == (None, True, ())
        assert prediction.warnings[0].startswith("unfamiliar image")


@pytest.mark.parametrize(("row", "column"), [(0, 3), (2, 1)])
def test_the_heat_is_where_the_picture_shows_its_class(data, predictors, tmp_path, row, column):
    picture = np.full((32, 32, 3), (142, 90, 118), np.uint8)
    picture[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = (255, 90, 0)
    Image.fromarray(picture).save(tmp_path / "spot.png")
    prediction = predictors[0].predict({"path": tmp_path / "spot.png"}, heat_map=True)
    (view,) = prediction.heat_map
    assert (prediction.classes[0].label, view.heat[row][column]) == ("red", 1)
    seen, overlay = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))) for png in (view.picture_png, view.overlay_png)
    )
    np.testing.assert_array_equal(seen, picture)
    assert [place // 8 for place in np.unravel_index(overlay[..., 3].argmax(), (32, 32))] == [row, column]


@pytest.mark.parametrize("field", ["surprises", "distances", "patients"])
def test_impossible_histograms_are_never_used(simulation, field):
    def negate(task, reply):
        return reply.model_copy(update={field: -1 - getattr(reply, field)}) if isinstance(reply, Histograms) else reply

    with pytest.raises(RoundError, match="cannot give"):
        list(simulation.run(Altered(simulation.sites, negate), field))
