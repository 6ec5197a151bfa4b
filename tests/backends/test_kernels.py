"""The kernels compile without a GPU, and each primitive does its job on both back ends."""

import ctypes
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from precond_cli.backends.cuda import kernels
from tests.truth import gaussian


@pytest.fixture(scope="module")
def nvrtc():
    wheels = find_spec("nvidia")
    folders = map(Path, wheels.submodule_search_locations if wheels else [])
    found = [path for folder in folders for path in folder.glob("*/lib/libnvrtc.so.*")]
    if not found:
        pytest.skip("NVRTC is not installed; its wheel is for Linux")
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found[0]))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_kernel_compiles(nvrtc, architecture):
    types = kernels.C_TYPES.values()
    names = [kernels.instance("row_dots", T) for T in types]
    names += [kernels.instance("scale_rows", In, Out) for In in types for Out in types]
    for shape in kernels.LEAF_SHAPES:
        names += [kernels.instance("leaf_inverse_factor", T, *shape) for T in types]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernels.source().encode(), None, 0, None, None)
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    options = (ctypes.c_char_p * 2)(f"-arch={architecture}".encode(), b"-ftz=true")  # As CuPy does.
    status = nvrtc.nvrtcCompileProgram(program, 2, options)

    def text_of(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, text := ctypes.create_string_buffer(size.value))
        return text.value.decode()

    assert (status, text_of("ProgramLog")) == (0, "")
    scaling = [entry for entry in text_of("PTX").split(".entry ") if "scale_rows" in entry[:40]]
    assert [".ftz" in entry for entry in scaling] == [False] * 4


@pytest.mark.parametrize("n", [1, 2, 7, 16, 17, 32, 33, 63, 64, 65, 100, 128])
def test_the_leaf(backend, n):
    X = gaussian(3, n, n + 5).astype(float)
    A = X @ X.mT + np.eye(n)
    A[1] *= -1
    with backend.active():
        W = backend.xp.zeros(A.shape)
        backend.leaf_inverse_factor(backend.to_device(np.tril(A)), W)
        W = backend.to_host(W)
    np.testing.assert_allclose(W[::2], np.linalg.inv(np.linalg.cholesky(A[::2])), atol=1e-12)
    assert not np.isfinite(W[1]).all()


def test_a_host_buffer_may_be_reused_at_once(gpu):
    side = 16 if "stand_in" in gpu.xp.__file__ else 4096  # A real GPU has to be kept busy.
    with gpu.active():
        buffer, busy = gpu.empty_host((1000,), np.float32), gpu.xp.ones((1, side, side))
        buffer[:] = 1
        gpu.matmul(busy, busy)
        copied = gpu.to_device(buffer)
        buffer[:] = 2
        assert (gpu.to_host(copied) == 1).all()


@pytest.mark.parametrize("cols", [1, 3, 8, 31, 300, 513, 5001])
def test_the_row_passes(backend, cols):
    R, Y = gaussian(2, 3, 7, cols).astype(float)
    factor = gaussian(3, 7).astype(float)
    with backend.active():
        dots = backend.to_host(backend.row_dots(backend.to_device(R), backend.to_device(Y)))
        scaled = backend.to_host(
            backend.scale_rows(backend.to_device(Y), backend.to_device(factor), np.float32)
        )
    np.testing.assert_allclose(dots, [np.vecdot(R, R), np.vecdot(R, Y), np.vecdot(Y, Y)])
    assert (scaled == (Y * factor[..., None]).astype(np.float32)).all()


@pytest.mark.parametrize("shape", [(1, 5, 9001), (1, 1100, 1200), (40, 300, 310), (2, 1, 4)])
def test_the_gram_matrix(backend, shape):
    X = gaussian(*shape).astype(float)
    with backend.active():
        for operand in (backend.to_device(X), backend.to_device(X.mT.copy()).mT):
            K = backend.to_host(backend.times_own_transpose(operand))
            np.testing.assert_allclose(np.tril(K), np.tril(X @ X.mT), atol=1e-9)
