from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models and profiles beside the checkout."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the third-party models and profiles in ../shared")
    return folder


@pytest.fixture(scope="session")
def recorded():
    """The folder of an engine that was timed on an H100, by name."""
    folders = [*(ROOT / "benches/recorded").glob("*/*"), *(ROOT / "tests/data/engines").iterdir()]
    return {folder.name: folder for folder in folders}.__getitem__
