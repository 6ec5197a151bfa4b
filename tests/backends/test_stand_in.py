"""The stand-in for CuPy refuses what CuPy does, and so catches mistakes in driving a device."""

import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import precond_cli
from precond_cli.devices.opening import open_gpu
from precond_cli.errors import GpuError
from tests.truth import gaussian


@pytest.mark.parametrize(
    "mistake",
    [
        np.asarray,
        np.flatnonzero,
        lambda a: a + np.ones(3),
        lambda a: np.ones(3) * a,
        lambda a: np.vecdot(a, a),
        lambda a: a.__setitem__(slice(None), np.ones(3)),
        lambda a: a.sum(where=a > 0),
        lambda a: a.resize(3),
    ],
)
def test_arrays_refuse_what_only_numpy_allows(stand_in, mistake):
    mistake(np.ones(3))
    with pytest.raises((TypeError, AttributeError)):
        mistake(stand_in.ones(3))


def while_recording(cupy, work):
    stream = cupy.cuda.Stream()
    stream.begin_capture()
    try:
        result = work()
    finally:
        graph = stream.end_capture()
    return graph, result


@pytest.mark.parametrize(
    "mistake", [lambda a: bool(a.all()), lambda a: a[a > 0], lambda a: a[[0]], lambda a: a @ a]
)
def test_a_recording_refuses_to_wait(stand_in, mistake):
    array = stand_in.ones(3)
    mistake(array)
    with pytest.raises(RuntimeError, match="StreamCaptureUnsupported"):
        while_recording(stand_in, lambda: mistake(array))


def test_a_recording_refuses_a_new_handle(stand_in):
    errors, ones = [], stand_in.ones((1, 2, 2))

    def in_a_new_thread():
        try:
            while_recording(stand_in, lambda: open_gpu(0).matmul(ones, ones))
        except RuntimeError as error:
            errors.append(str(error))

    thread = threading.Thread(target=in_a_new_thread)
    thread.start()
    thread.join()
    assert errors == ["cudaErrorStreamCaptureUnsupported: a new cuBLAS handle"]


def test_a_graph_replays_on_its_own_memory(stand_in):
    array = stand_in.ones(3)
    graph, doubled = while_recording(stand_in, lambda: (2 * array)[1:].sum())
    array[...] = 5
    graph.launch()
    assert float(doubled) == 20


def test_an_upload_from_pinned_memory_is_only_queued(stand_in):
    buffer, array = open_gpu(0).empty_host((3,), float), stand_in.empty(3)
    array.set(buffer)
    buffer[:] = 7
    assert array.get().tolist() == [7, 7, 7]


def test_recurring_calls_do_replay_a_graph(stand_in):
    before = stand_in._device.Graph.launches
    for _ in range(5):
        precond_cli.precondition(stand_in.asarray(gaussian(7, 5)))
    assert stand_in._device.Graph.launches == before + 3


def test_each_new_thread_makes_its_handle_before_it_records(stand_in):
    """A new thread often gets the identifier of one that has ended."""
    R, results = stand_in.asarray(gaussian(6, 9)), []
    before = stand_in._device.Graph.launches
    for _ in range(12):
        thread = threading.Thread(
            target=lambda: results.extend(precond_cli.precondition(R).P for _ in range(3))
        )
        thread.start()
        thread.join()
    assert (len(results), stand_in._device.Graph.launches) == (36, before + 12)


def test_a_recording_that_fails_is_not_tried_again(stand_in, monkeypatch):
    attempts = []

    def fail(stream):
        attempts.append(stream)
        raise stand_in.cuda.runtime.CUDARuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr(stand_in.cuda.Stream, "begin_capture", fail)
    results = [precond_cli.precondition(stand_in.asarray(gaussian(8, 3))) for _ in range(6)]
    assert len(attempts) == 1
    assert (results[0].P == results[-1].P).all()


def test_cusolver_gets_bounded_batches_and_its_errors_are_the_gpus(stand_in, monkeypatch):
    solve, sizes = stand_in.linalg.eigvalsh, []
    monkeypatch.setattr(
        stand_in.linalg, "eigvalsh", lambda K, **how: sizes.append(len(K)) or solve(K, **how)
    )
    found = open_gpu(0).eigenvalues(stand_in.asarray(np.arange(40000.0).reshape(-1, 1, 1)))
    assert found.get().ravel().tolist() == list(range(40000))
    assert 1049 * max(sizes) < 2**25
    with pytest.raises(GpuError), open_gpu(0).active():
        raise type("CUSOLVERError", (RuntimeError,), {})("CUSOLVER_STATUS_ALLOC_FAILED")


def test_a_t4_has_64_cores_to_an_sm(stand_in, monkeypatch):
    usual = open_gpu(0).flops(is_single=True)
    monkeypatch.setattr(stand_in.cuda.Device, "compute_capability", "75")
    assert open_gpu(0).flops(is_single=True) == usual / 2


def test_a_tensor_is_exported_with_its_own_device_current(stand_in, monkeypatch):
    """This `torch` has the rule of PyTorch's Tensor.__dlpack__, and a tensor on cuda:1."""
    from precond_cli.backends.cuda.gpu import Gpu

    current = [0]

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    class Tensor:
        def __dlpack__(self, **options):
            if current[-1] != 1:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return np.arange(3.0).__dlpack__(**options)

    torch = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=device))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert Gpu(1).to_device(Tensor()).get().tolist() == [0, 1, 2]
    assert current == [0]
