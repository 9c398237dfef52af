import base64
import io

import numpy as np
import pytest
from PIL import Image

from tests.rounds.federation import offline, simulation_of, write_site, write_study
from wardround.model.predictor import Predictor
from wardround_cli.simulation.report import figures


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


def test_a_site_with_no_held_out_patients_calibrates_by_leaving_its_own_out(data, predictors):
    prediction = predictors[0].predict({"path": data / "a" / "a-red-22.png"})
    assert (predictors[0].manifest.trust.held_out_cases, prediction.label_set, prediction.warnings) == (
        40,
        ("red",),
        (),
    )


def test_a_small_site_is_not_sure_of_labels_that_mean_nothing(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 25, "blue": 25}, looks={"blue": "red"})
    write_study(tmp_path / "data", tiny_backbone, epochs=0)
    (version,) = simulation_of(tmp_path / "data", tmp_path / "state", "trusting").run()
    answers = [Predictor(version.folder).predict({"path": path}) for path in (tmp_path / "data").glob("a/*-2[5-9].png")]
    assert np.mean([each.classes[0].probability for each in answers]) < 0.65


def test_an_answer_names_the_labels_that_the_model_has_not_learnt(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 20, "blue": 20, "grey": 2})
    write_study(tmp_path / "data", tiny_backbone)
    (version,) = simulation_of(tmp_path / "data", tmp_path / "state").run()
    prediction = Predictor(version.folder).predict({"path": tmp_path / "data" / "a" / "a-red-22.png"})
    assert (prediction.not_learnt, "has not learnt grey" in prediction.warnings[-1]) == (("grey",), True)


def test_a_test_case_that_gets_no_label_counts_as_wrong(tmp_path, tiny_backbone):
    write_site(tmp_path / "data" / "a", {"red": 20, "blue": 20})
    Image.fromarray(np.uint8(255 * (np.indices((32, 32)).sum(axis=0) % 2))).save(
        tmp_path / "data" / "a" / "a-red-22.png"
    )
    write_study(tmp_path / "data", tiny_backbone, epochs=0)
    (version,) = simulation_of(tmp_path / "data", tmp_path / "state", "trusting").run()
    assert (version.manifest.domains[0].unfamiliar, figures(version.manifest.domains)["accuracy"]) == ((0, 1), 90)


def test_patients_and_sites_are_counted_and_an_offline_site_still_stands_behind_its_classes(
    data, simulation, predictors
):
    *_, version = simulation.run(
        offline(simulation.sites, lambda task: (task.round, task.domain.name) == (2, "a")), "x"
    )
    held_out = len(simulation.sites.embeddings(simulation.arrivals[1]).splits["val"])
    for predictor in (predictors[1], Predictor(version.folder)):
        classes = predictor.predict({"path": data / "a" / "a-red-22.png"}).classes
        assert {each.label: each.sites for each in classes} == {"red": 2, "blue": 2, "grey": 1}
        assert sum(each.patients for each in classes) == 290 - held_out


def test_an_unfamiliar_image_gets_no_label(predictors, tmp_path):
    Image.fromarray(np.uint8(255 * (np.indices((32, 32)).sum(axis=0) % 2))).save(tmp_path / "checks.png")
    for prediction in (each.predict({"path": tmp_path / "checks.png"}) for each in predictors):
        assert (prediction.label, prediction.unfamiliar, prediction.label_set) == (None, True, ())
        assert prediction.warnings[0].startswith("unfamiliar image")


@pytest.mark.parametrize(("row", "column"), [(0, 3), (2, 1)])
def test_the_heat_is_where_the_picture_shows_its_class(data, tmp_path, row, column):
    first = next(simulation_of(data, tmp_path / "state").run())
    picture = np.full((32, 32, 3), (142, 90, 118), np.uint8)
    picture[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = (255, 90, 0)
    Image.fromarray(picture).save(tmp_path / "spot.png")
    prediction = Predictor(first.folder).predict({"path": tmp_path / "spot.png"}, heat_map=True)
    (view,) = prediction.heat_map
    assert (prediction.classes[0].label, view.heat[row][column]) == ("red", 1)
    seen, overlay = (
        np.asarray(Image.open(io.BytesIO(base64.b64decode(png)))) for png in (view.picture_png, view.overlay_png)
    )
    np.testing.assert_array_equal(seen, picture)
    assert [place // 8 for place in np.unravel_index(overlay[..., 3].argmax(), (32, 32))] == [row, column]
