import io
import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from benchmarks import drdn, drdn_cifar100, drdn_unfamiliar
from tests.drdn.tiny import write_study
from tests.rounds.federation import write_site
from wardround.protocol.study import read_study


def test_the_figures_are_those_that_one_gets_by_hand():
    first = np.array([[9, 1], [1, 9]])
    second = np.array([[5, 1, 4], [0, 7, 3], [2, 0, 8]])
    assert drdn.figures([first, second], np.array([0, 0, 1])) == {
        "accuracy_by_step": pytest.approx([90, 200 / 3]),
        "average_accuracy": pytest.approx((90 + 200 / 3) / 2),
        "last_accuracy": pytest.approx(200 / 3),
        "backward_transfer": pytest.approx(60 - 90),
        "cross_task_confusion": pytest.approx(90),
    }


def test_the_cifar100_study_has_the_papers_sizes_and_schedule():
    recipe = read_study(drdn.STUDIES / "cifar100-drdn.toml").drdn
    changed = {name for name, value in recipe if value != type(recipe).model_fields[name].default}
    assert changed == {"patch_px", "distortion", "prototypes", "max_forgetting"}


def test_the_cifar100_command_runs_from_the_archive_to_the_figures(tmp_path, monkeypatch, capsys):
    """On 6 made-up classes in 3 steps."""
    random = np.random.default_rng(0)
    rows = {
        split: random.integers(256, size=(6 * count, 3074), dtype=np.uint8)
        for split, count in (("train", 7), ("test", 1))
    }
    files = {"fine_label_names.txt": b"a\nb\nc\nd\ne\nf\n"}
    for split, each in rows.items():
        each[:, 1] = np.arange(len(each)) % 6
        files[f"{split}.bin"] = each.tobytes()
    archive = tmp_path / "cifar.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"cifar-100-binary/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    write_study(tmp_path, epochs=1, prototypes=False, max_forgetting=1)
    options = ["--cpu", "--json", "--seeds", "0", "--study", tmp_path / "study.toml", "--state", tmp_path / "state"]
    monkeypatch.setattr("sys.argv", ["drdn_cifar100", *map(str, [archive, *options])])
    monkeypatch.setattr(drdn_cifar100, "STEPS", 3)
    drdn_cifar100.main()

    [run] = json.loads(capsys.readouterr().out)
    assert (run["method"], len(run["accuracy_by_step"]), run["test_cases"]) == ("drdn", 3, 6)
    [manifest] = tmp_path.glob("state/*/*/models/3/manifest.json")
    assert [each["cases"] for each in json.loads(manifest.read_text())["domains"]] == [14] * 3, "every row trains"
    [picture] = tmp_path.glob("state/cifar100-*/*/test-0.png")
    assert np.asarray(Image.open(picture))[0, 1].tolist() == rows["test"][0, [3, 1027, 2051]].tolist()


def test_the_unfamiliar_command_sets_each_kind_against_the_other(tmp_path, monkeypatch, capsys):
    for kind, colours in {"warm": ("red", "grey"), "cold": ("blue", "green")}.items():
        write_site(tmp_path / kind / "a", dict.fromkeys(colours, 15), dict.fromkeys(colours, colours[0]))
    folders = [tmp_path / "warm", tmp_path / "cold", "--size-px", 32, "--state", tmp_path / "state"]
    monkeypatch.setattr("sys.argv", ["drdn_unfamiliar", *map(str, folders)])
    drdn_unfamiliar.main()
    assert capsys.readouterr().out.splitlines()[-2:] == ["| warm | 0.0 | 100.0 |", "| cold | 100.0 | 0.0 |"]
