"""Which device does the work. CuPy is imported only once a GPU is known to be worth starting."""

import re
import threading
from collections.abc import Callable

from precond_cli.backends.base import Backend, T
from precond_cli.backends.cpu import CPU
from precond_cli.backends.host import SPEED_UP, has_kernels
from precond_cli.devices.opening import has_driver, open_gpu
from precond_cli.errors import GpuError, InputError, Notice, NoticeKind, Notify

# Fitted to whole commands on an H100 with 16 cores.
GPU_START_SECONDS = 0.6
GPU_CALL_SECONDS = 0.002  # The launches and transfers of one block, however small.
CPU_FLOPS_PER_THREAD = 2e10  # With NumPy alone.
FILE_BYTES_PER_SECOND = 6e9
TRANSFER_BYTES_PER_SECOND = 2e10  # To or from a GPU, over PCIe 4.
SINGLE_SPEED_UP = 1.7  # On the CPU.


class Devices:
    """The devices that `--device` allows, over the whole of a run."""

    def __init__(self, request: str, threads: int, notify: Notify) -> None:
        match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", request)
        if not match:
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {request!r}")
        self._cpu_flops = CPU_FLOPS_PER_THREAD * threads * (SPEED_UP if has_kernels() else 1)
        self._notify = notify
        self._required = open_gpu(int(match[1] or 0)) if request.startswith("cuda") else None
        self._may_choose_gpu = request == "auto"
        self._seconds_so_far = 0.0
        self._giving_up = threading.Lock()

    def pick(
        self,
        flops: float,
        stored_bytes: int = 0,
        *,
        times: float = 1,
        is_single: bool = False,
    ) -> Backend:
        """The device for work of this size, in a run that seems to hold it so many times."""
        if self._required:
            return self._required
        on_cpu = flops / (self._cpu_flops * (SINGLE_SPEED_UP if is_single else 1))
        # Reading and writing go on meanwhile, so a GPU saves only the time beyond theirs.
        seconds = max(0, on_cpu - stored_bytes / FILE_BYTES_PER_SECOND)
        # Counting past work too lets a long stream of unknown length move to the GPU.
        self._seconds_so_far += seconds
        repays_start = max(self._seconds_so_far, seconds * times) > GPU_START_SECONDS
        if not (self._may_choose_gpu and repays_start and seconds > GPU_CALL_SECONDS):
            return CPU
        self._seconds_so_far += GPU_START_SECONDS  # Once started, it stays worth using.
        if not has_driver():
            return CPU
        try:
            gpu = open_gpu(0)
        except GpuError as error:
            self._give_up(error)
            return CPU
        on_gpu = GPU_CALL_SECONDS + flops / gpu.flops(is_single=is_single)
        on_gpu += 2 * stored_bytes / TRANSFER_BYTES_PER_SECOND
        return gpu if on_gpu < on_cpu else CPU

    def with_cpu_fallback(self, backend: Backend, work: Callable[[Backend], T]) -> T:
        """Do the work on `backend`, or on the CPU if `auto` chose a GPU that fails."""
        if backend.is_host or self._required:
            return work(backend)
        if self._may_choose_gpu:
            try:
                return work(backend)
            except GpuError as error:
                self._give_up(error)
        return work(CPU)

    def _give_up(self, error: GpuError) -> None:
        with self._giving_up:
            was_allowed, self._may_choose_gpu = self._may_choose_gpu, False
        if was_allowed:
            self._notify(Notice(NoticeKind.DEVICE, f"using the CPU: {error.cause}"))
