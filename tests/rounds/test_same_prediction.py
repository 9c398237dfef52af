import numpy as np
import pytest

from tests.rounds.federation import simulation_of, write_phantoms
from wardround.imaging.upload import for_upload
from wardround.model.predictor import Predictor
from wardround.model.prototypes import Head
from wardround.model.version import read_weights


def test_a_series_gets_one_prediction_from_a_sites_folder_and_from_an_upload(tmp_path, tiny_backbone):
    site = tmp_path / "data" / "site"
    write_phantoms(site, ["train"] * 12 + ["test"] * 4)
    settings = f"name = 's'\nkind = 'volume'\nsize_px = 32\nslices_per_plane = 2\nbackbone = '{tiny_backbone}'"
    (site.parent / "study.toml").write_text(settings)
    simulation = simulation_of(site.parent, tmp_path / "state", "trusting")
    (version,), (arrival,) = simulation.run(), simulation.arrivals

    adapter, prototypes = read_weights(version.folder, version.manifest)
    embeddings = simulation.sites.embeddings(arrival)
    at_site = Head.from_message(prototypes).cosines(embeddings.sample(adapter.digest, "test").embeddings)
    assert np.ptp(at_site[:, 0].numpy()) > 0.001
    for index, cosines in zip(embeddings.splits["test"], at_site.tolist(), strict=True):
        name, content = for_upload(arrival.study.settings, {"path": site / arrival.domain.cases[index].path}).files[
            "path"
        ]
        (tmp_path / name).write_bytes(content)
        classes = Predictor(version.folder).predict({"path": tmp_path / name}).classes
        assert {score.label: score.similarity for score in classes} == pytest.approx(
            dict(zip("ab", cosines, strict=True)), abs=1e-4
        )
