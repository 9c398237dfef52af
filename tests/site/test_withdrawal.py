"""What `site withdraw` leaves of a folder's images in the state folder."""

import shutil

from tests.site.hospital import real_summarise, scripted, study_state, summarise
from wardround_client.dataset.domain import open_domain

RECORDS = {"ledger.db", "node.key", "noise.key", "policy.json", "run.lock", "site.json", "withdrawals.lock"}


def files(hospital):
    root = hospital.state.root
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def check(hospital, folder, tmp_path, size_px):
    (tmp_path / "other.toml").write_text(f'name = "other"\nkind = "image"\nsize_px = {size_px}')
    hospital.run("check", folder, "--study", tmp_path / "other.toml")


def test_only_the_sites_records_stay(working, tmp_path):
    check(working, working.data.folder, tmp_path, 48)
    check(working, shutil.copytree(working.data.folder, tmp_path / "its earlier path"), tmp_path, 32)
    working.approve()
    assert working.ask(real_summarise()) == "summary"
    assert {name.split("/")[0] for name in files(working)} >= {"cache", "checks", "embeddings"}
    working.run("withdraw", "--yes")
    assert files(working) <= RECORDS


def test_images_that_a_round_was_still_reading_go_too(approved):
    def work(task, on_progress, policy):
        approved.run("withdraw", "--yes")
        open_domain(approved.data.folder, task.study.settings, task.study.labels, approved.state.cache)
        return scripted(task, on_progress, policy)

    approved.work = work
    assert approved.ask(summarise()) == "domain_not_offered"
    assert files(approved) <= RECORDS


def test_a_folder_that_is_replaced_leaves_nothing(offered, tmp_path):
    check(offered, offered.data.folder, tmp_path, 48)
    before = {name for name in files(offered) if name.startswith(("cache", "checks"))}
    other = shutil.copytree(offered.data.folder, tmp_path / "other")
    offered.run("add", other, "--study", "spots", "--name", "site")
    assert before and not before & files(offered)


def test_another_offer_keeps_its_copies_and_is_named(offered):
    offered.coordinator.studies["moles"] = study_state(name="moles", size_px=48)
    before = set(offered.state.cache.iterdir())
    offered.add(study="moles")
    kept = set(offered.state.cache.iterdir()) - before
    assert "still offered to moles" in offered.run("withdraw", "--study", "spots", "--yes").text
    assert kept and set(offered.state.cache.iterdir()) == kept


def test_what_cannot_be_deleted_is_named(offered, monkeypatch):
    [copy] = offered.state.cache.iterdir()
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    said = offered.run("withdraw", "--yes").text
    assert f"{copy} holds patients' data and could NOT be deleted" in said
    assert "are deleted" not in said
