import pytest


@pytest.fixture(autouse=True, params=["compiled", "numpy"])
def kernels(request, monkeypatch):
    """One thread each, since the tests run side by side."""
    pytest.importorskip("torch").set_num_threads(1)
    monkeypatch.setenv("PRECOND_KERNELS", request.param)
