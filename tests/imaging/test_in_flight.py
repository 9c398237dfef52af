"""How much is read at once."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.imaging.writers import VOLUMES, classic_series, phantom, refusal, write_nifti, write_series
from wardround.imaging import in_flight, prepare
from wardround.imaging.in_flight import BYTES_PER_VOXEL, MEMORY_SHARE, ROOM, Room
from wardround.imaging.upload import for_upload


def room_for(voxels, cores=12):
    return Room(cores, int(voxels * BYTES_PER_VOXEL / MEMORY_SHARE))


@pytest.mark.parametrize("read", [prepare.prepare_case, for_upload])
@pytest.mark.parametrize(("volumes", "cores", "at_once"), [(2.5, 12, 2), (0.5, 12, 1), (99, 3, 3)])
def test_volumes_are_read_only_as_far_as_they_fit(tmp_path, monkeypatch, read, volumes, cores, at_once):
    paths = [write_nifti(tmp_path / "a.nii.gz", *phantom()), write_series(tmp_path / "b", classic_series(*phantom()))]
    for name, value in vars(room_for(volumes * phantom()[0].size, cores)).items():
        monkeypatch.setattr(ROOM, name, value)
    read_case, together, inside, counts = prepare.read_case, threading.Barrier(at_once, timeout=60), set(), []

    def watched(*given):
        scans = read_case(*given)
        inside.add(threading.get_ident())
        together.wait()
        time.sleep(0.03)
        counts.append(len(inside))
        inside.remove(threading.get_ident())
        return scans

    monkeypatch.setattr(f"{read.__module__}.read_case", watched)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda path: read(VOLUMES, {"path": path}), paths * 3))
    assert max(counts) == at_once


def test_cases_of_several_inputs_never_wait_for_each_other_for_ever():
    room, held, peaks = room_for(100), {}, []

    def case(seed):
        with room.for_case():
            for voxels in random.Random(seed).choices([5, 30, 60], k=3):
                room.reserve("a", voxels)
                held[seed] = held.get(seed, 0) + voxels
                sizes = list(held.values())
                peaks.append(sum(sizes) - max(sizes))
                time.sleep(0.001)
            del held[seed]

    threads = [threading.Thread(target=case, args=[seed], daemon=True) for seed in range(60)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    assert len(peaks) == 180 and max(peaks) <= 100


def test_a_case_that_could_never_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ROOM, "memory_bytes", 1000)
    assert "memory" in refusal(VOLUMES, write_nifti(tmp_path / "a.nii", *phantom())).cause


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/b/memory.max": "max", "a/memory.max": "4096"}),
        (
            "4:memory:/docker/7\n1:cpu,cpuacct:/docker/7",
            {"cpu/cpu.cfs_quota_us": "2000", "cpu/cpu.cfs_period_us": "1000", "memory/memory.limit_in_bytes": "4096"},
        ),
    ],
    ids=["container", "service", "version 1"],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, own, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(in_flight, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(in_flight, "OWN_GROUPS", tmp_path / "own")
    assert in_flight.usable_cores() == 64 and in_flight.usable_memory_bytes() > 1 << 29
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (in_flight.usable_cores(), in_flight.usable_memory_bytes()) == (2, 4096)
