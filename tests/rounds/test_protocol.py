import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from wardround.errors import InputError, MismatchError
from wardround.protocol import wire
from wardround.protocol.replies import REPLY, Scores
from wardround.protocol.study import read_study

STUDY = 'name = "heart"\nkind = "volume"\nmodality = "MR"\n'


@given(arrays(np.int64, array_shapes(min_dims=0, min_side=0)))
def test_an_array_survives_the_wire_in_any_layout(array):
    back = wire.decode(wire.encode(Scores(answers=array.T)), REPLY).answers
    np.testing.assert_array_equal(back, array.T, strict=True)


def stored(text, **arrays):
    return safetensors.numpy.save({"json": np.frombuffer(text.encode(), np.uint8), **arrays})


@pytest.mark.parametrize(
    "content",
    [
        b"",
        wire.encode(Scores(answers=np.ones(3)))[:-1],
        stored('{"step": "scores", "answers": "x"}', x=np.array([np.nan])),
        stored('{"step": "scores", "answers": "x"}', x=np.ones(1), pixels=np.ones(9)),
        stored('{"step": "failure", "code": "site_error", "detail": "scan.png"}'),
    ],
    ids=["empty", "cut off", "not finite", "stray array", "stray field"],
)
def test_a_message_with_anything_else_in_it_is_refused(content):
    with pytest.raises(MismatchError):
        wire.decode(content, REPLY)


def test_a_study_file_reads_as_people_save_it(tmp_path):
    (tmp_path / "clean").write_text(STUDY)
    (tmp_path / "typed").write_bytes(b'\xef\xbb\xbfname = "heart"\r\n\r\nkind = "Volume"\r\nmodality = "mri"\r\n')
    assert read_study(tmp_path / "typed") == read_study(tmp_path / "clean")
    assert read_study(tmp_path / "clean").size_px == 112


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("may_miror = true", "may_miror"),
        ("window_hu = [400, -1000]", "lowest, highest"),
        ('inputs = ["label"]', "distinct names"),
        ('labels = ["Normal", "normal "]', "share a name"),
        ("size_px = ", "line 4"),
    ],
)
def test_a_wrong_study_file_names_its_cause(tmp_path, line, cause):
    (tmp_path / "study.toml").write_text(STUDY + line + "\n")
    with pytest.raises(InputError, match=cause):
        read_study(tmp_path / "study.toml")


def test_a_backbone_folder_is_found_beside_the_study_file(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "study.toml").write_text(STUDY + 'backbone = "weights"')
    assert read_study(tmp_path / "study.toml").backbone == str(tmp_path.resolve() / "weights")
