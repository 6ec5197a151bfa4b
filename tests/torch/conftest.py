import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """The tests run side by side."""
    pytest.importorskip("torch").set_num_threads(1)


@pytest.fixture(params=["compiled", "numpy"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("PRECOND_KERNELS", request.param)
