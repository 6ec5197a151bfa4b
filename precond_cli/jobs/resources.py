"""What a run may use. None leaves it to the job's allocation."""

import math
import re
from dataclasses import dataclass

from precond_cli.errors import InputError

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
MOST_THREADS = 1024


@dataclass(frozen=True)
class Resources:
    device: str = "auto"
    threads: int | None = None
    max_memory: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and not 1 <= self.threads <= MOST_THREADS:
            raise InputError(f"--threads must be from 1 to {MOST_THREADS}, not {self.threads}")


def parse_size(text: str | None) -> int | None:
    """Bytes, from a text such as 512M, 1.5G or 4GiB."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]*)?) ?(?:([KMGT])I?)?B?", text.upper())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < _UNITS["M"]:
        raise InputError(f"--max-memory must be a size of at least 1M, such as 4G, not {text!r}")
    return size


def size_text(size: int) -> str:
    """Rounded up, and in a form that --max-memory takes."""
    if size < 10 * _UNITS["G"]:
        return f"{math.ceil(size / _UNITS['M'])}M"
    return f"{math.ceil(size / _UNITS['G'])}G"
