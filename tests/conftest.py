from pathlib import Path

import pytest

ZOO = Path(__file__).resolve().parents[2] / "shared" / "zoo"


@pytest.fixture(scope="session")
def zoo():
    if not ZOO.is_dir():
        pytest.skip("needs the third-party models and data in ../shared/zoo")
    return ZOO
