"""Paths that leave the folder, and sheets that are too large."""

import io
import random
import struct
import tracemalloc
import zipfile

import pytest

from tests.dataset.folders import HEADER, kinds, refusal, write_image
from tests.dataset.test_sheets import save_workbook

WORKSHEET = "xl/worksheets/sheet1.xml"


@pytest.mark.parametrize(
    "path",
    [
        "../secret.png",
        "images/../../secret.png",
        "..\\secret.png",
        "OUT/secret.png",
        "link.png",
        "up/secret.png",
    ],
)
def test_a_path_cannot_leave_the_folder(site, tmp_path, path):
    write_image(tmp_path / "secret.png", 99)
    (site.folder / "link.png").symlink_to(tmp_path / "secret.png")
    (site.folder / "up").symlink_to(tmp_path)
    site.rows[0][0] = path.replace("OUT", str(tmp_path))
    report = site.save().check()
    assert (report["usable"], kinds(report)[0]) == (23, ("outside_folder", 2))


def test_a_link_inside_a_case_cannot_leave_the_folder(site, tmp_path):
    write_image(tmp_path / "secret.png", 99)
    (site.folder / "case").mkdir()
    (site.folder / "case/link.png").symlink_to(tmp_path / "secret.png")
    site.rows[0][0] = "case"
    assert kinds(site.save().check())[0] == ("outside_folder", 2)


def test_a_site_can_allow_a_linked_folder(site, tmp_path):
    (site.folder / "images").rename(tmp_path / "nas")
    (site.folder / "images").symlink_to(tmp_path / "nas")
    assert "linked_folders" in site.check()["problems"][0]["remedy"]
    assert site.write("domain.toml", f"linked_folders = ['{tmp_path}/nas']").check()["usable"] == 24


def test_oversized_text(site):
    with (site.folder / "labels.csv").open("ab") as sheet:
        sheet.truncate(65 << 20)
    assert refusal(site.check())[0] == "file_too_large"
    assert refusal(site.write("labels.csv", "path,label" + "\n" * (2 << 20)).check())[0] == "file_too_large"
    assert "far too long" in refusal(site.write("labels.csv", "path,label\n" + "," * (1 << 20)).check())[1]


def repack(site, change):
    save_workbook(site, [HEADER, *site.rows])
    path, packed = site.folder / "labels.xlsx", io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in sorted(source.namelist(), key=WORKSHEET.__eq__):
            target.writestr(name, change(source.read(name)) if name == WORKSHEET else source.read(name))
    path.write_bytes(packed.getvalue())
    return path


@pytest.mark.parametrize("lies", [False, True])
def test_a_workbook_bomb_is_never_unpacked(site, lies):
    path = repack(site, lambda xml: xml.replace(b"</row>", b"<c/>" * (10 << 20) + b"</row>", 1))
    if lies:
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, content.rfind(b"PK\x01\x02") + 24, 1000)
        path.write_bytes(content)
    tracemalloc.start()
    kind, _ = refusal(site.check())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kind == ("sheet_unreadable" if lies else "file_too_large")
    assert peak < 20 << 20


def test_a_workbook_cannot_expand_entities_or_skip_to_a_far_row(site):
    repack(site, lambda xml: b'<!DOCTYPE x [<!ENTITY a "aaaa">]>' + xml[xml.index(b"<worksheet") :])
    assert refusal(site.check())[0] == "sheet_unreadable"
    repack(site, lambda xml: xml.replace(b"</sheetData>", b'<row r="2000000000"/></sheetData>'))
    assert refusal(site.check())[0] == "file_too_large"


def test_a_workbook_that_packs_loosely_cannot_hide_a_huge_row(site):
    padding = b"<!--%s-->" % random.Random(0).randbytes(100_000).hex().encode()
    repack(site, lambda xml: xml.replace(b"</row>", b"<c/>" * 600_000 + b"</row>", 1) + padding)
    assert "one row or style list" in refusal(site.check())[1]


def test_a_cut_off_workbook(site):
    path = repack(site, lambda xml: xml)
    path.write_bytes(path.read_bytes()[:-100])
    assert refusal(site.check())[0] == "sheet_unreadable"
