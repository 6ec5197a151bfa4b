"""The keys that arrays get in an archive."""

import re

from precond_cli.formats.base import UNNAMED
from precond_cli.formats.result_file import name_bytes, name_text

# What Kaldi forbids in a key, and what a reader would take for a BOM or the start of a matrix.
_NOT_IN_A_KEY = re.compile(rb"[\0- \x7f\xff]|^\xef\xbb\xbf|^\[$")


def key_of(name: str | None) -> str:
    def percent_encoded(found: re.Match[bytes]) -> bytes:
        return b"".join(b"%%%02X" % byte for byte in found[0])

    return name_text(_NOT_IN_A_KEY.sub(percent_encoded, name_bytes(name or UNNAMED)))


def key_in_stack(key: str, index: int, count: int) -> str:
    """KEY-00, KEY-01 and so on. Padded, the keys are sorted and the records equal in size."""
    digits = len(str(count - 1))
    return f"{key}-{index:0{digits}}"
