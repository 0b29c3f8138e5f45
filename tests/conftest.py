from pathlib import Path

import pytest

ZOO = Path(__file__).resolve().parents[2] / "shared" / "zoo"


@pytest.fixture(scope="session")
def zoo():
    if not ZOO.is_dir():
        pytest.skip("needs the third-party models and data in ../shared/zoo")
    return ZOO


@pytest.fixture(scope="session", autouse=True)
def private_build_cache(tmp_path_factory):
    """Keeps native builds out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QIR_CACHE", str(tmp_path_factory.mktemp("builds")))
        yield
