import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("WARDROUND_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "dicom").is_dir():
        pytest.skip(f"the real data sets are not in {folder}; name their folder in WARDROUND_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    from benchmarks.tiny import write_backbone

    return write_backbone(tmp_path_factory.mktemp("tiny-backbone"))
