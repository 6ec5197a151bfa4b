"""Files that are not read, each with the line that converts it."""

import re
import shlex

from precond_cli.errors import InputError

_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_PICKLE = re.compile(rb"\x80[\x02-\x05]|(\(dp\d+\n.*|\(lp\d+\n)?cnumpy[\w.]*\n", re.DOTALL)
_OLD_PYTORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Its magic number, pickled.
# A control character, or the first byte of .npy or of HDF5.
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1f]|^\x93|^\x89")


def _python(code: str) -> str:
    """The shell command that runs this code. Double quotes read better, where they are safe."""
    if re.search(r'["$`\\!]', code):
        return f"python -c {shlex.quote(code)}"
    return f'python -c "{code}"'


def _old_pytorch(path: str) -> InputError:
    loaded = f"torch.load({path!r}, map_location='cpu', weights_only=True)"
    code = f"import torch; torch.save({loaded}, 'converted.pt')"
    cause = "this is a PyTorch file from before the zip format, and such a pickle is never loaded"
    return InputError(cause, hint=f"convert it: {_python(code)}")


def sparse(hint: str) -> InputError:
    return InputError("this is a sparse matrix, and only dense arrays are read", hint=hint)


def scipy_sparse(path: str) -> InputError:
    dense = f"scipy.sparse.load_npz({path!r}).toarray()"
    code = f"import numpy, scipy.sparse; numpy.save('R.npy', {dense})"
    return sparse(f"convert it: {_python(code)}")


def octave_without_rows(kind: str) -> InputError:
    cause = f"this is Octave's {kind[:40]}, whose lines are not the matrix's rows"
    return InputError(cause, hint="in Octave: R = full(R); save -ascii -double R.txt R")


def pandas_frame(path: str, key: str) -> InputError:
    values = f"pandas.read_hdf({path!r}, {key!r}).to_numpy(float)"
    code = f"import numpy, pandas; numpy.save('R.npy', {values})"
    cause = "this is a pandas frame, whose columns are stored apart by their types"
    return InputError(cause, hint=f"save its values: {_python(code)}")


def _pickle(path: str) -> InputError:
    code = f"import numpy, pickle; numpy.save('R.npy', pickle.load(open({path!r}, 'rb')))"
    cause = "this is a pickle, which could run code and is never loaded"
    return InputError(cause, hint=f"if you trust it, convert it: {_python(code)}")


def is_other_text(head: bytes) -> bool:
    """Whether a file that begins with `head` is text, and of no kind that is known here."""
    return not _BINARY.search(head) and _known_kind(path="", head=head) is None


def unreadable(path: str, head: bytes) -> InputError:
    """Why a file that begins with `head` is in none of our formats."""
    if refusal := _known_kind(path, head):
        return refusal
    return InputError(
        "unknown format, or a truncated or damaged file",
        hint="the formats are .npy, .npz, HDF5, MATLAB v7.3, safetensors, PyTorch's, Kaldi's "
        "and tables in text",
    )


def _known_kind(path: str, head: bytes) -> InputError | None:
    quoted = shlex.quote(path)
    if not head:
        return InputError("the input is empty")
    if _PICKLE.match(head):
        return _old_pytorch(path) if _OLD_PYTORCH in head[:32] else _pickle(path)
    for magic, program in _COMPRESSORS.items():
        if head.startswith(magic):
            hint = f"unpack it on the way: {program} -dc {quoted} | precond precondition -"
            return InputError(f"this file is compressed with {program}", hint=hint)
    if head.startswith(b"MATLAB 5.0"):
        hint = "in MATLAB: save('R.mat', 'R', '-v7.3')"
        return InputError("this MATLAB file is older than version 7.3", hint=hint)
    if re.match(rb"CDF[\x01\x02\x05]", head):
        hint = f"convert it to NetCDF-4: nccopy -k nc4 {quoted} R.nc"
        return InputError("this is a NetCDF-3 file, which is not HDF5", hint=hint)
    if head.startswith(b"version https://git-lfs"):
        return InputError("this is a Git LFS pointer, not the data", hint="run git lfs pull")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return InputError("this text is UTF-16, not UTF-8", hint="save it as CSV UTF-8")
    return None
