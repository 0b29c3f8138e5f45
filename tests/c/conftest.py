import pytest

from qir_backends.c.x86.target import Avx2, Avx512
from tests.c.machines import machine  # noqa: F401


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QIR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "native"


@pytest.fixture(params=[Avx2(), Avx512()], ids=lambda target: target.name)
def x86(request):
    if not request.param.runs_here:
        pytest.skip(f"this processor cannot run {request.param.name} code")
    return request.param
