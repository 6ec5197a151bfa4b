"""The layout of result files, which HDF5 and .npz share."""

from collections.abc import Mapping

from precond_cli.errors import InputError
from precond_cli.formats.base import NO_SETTINGS, Scalar

FORMAT_VERSION = 1
FIELDS = frozenset({"P", "gamma", "beta", "lambda", "scale", "eigenvalues", "mask"})

# Other programs' files have a format_version too, so it takes a signature to tell ours.
SIGNATURE_KEY = "created_by"
SIGNATURE = "precond"
STAMP: Mapping[str, Scalar] = {SIGNATURE_KEY: SIGNATURE, "format_version": FORMAT_VERSION}

# A dump by `record` has these settings. Its arrays are layers, whose leading axes are rows.
RECORDED_BY = "recorded_by"
WITHOUT_BIAS = "without_bias"


def recorded_settings(found: Mapping[str, object]) -> Mapping[str, Scalar]:
    """The settings among a file's top-level values, if it is a result file."""
    settings = {key: value for key, value in found.items() if isinstance(value, Scalar)}
    if settings.pop(SIGNATURE_KEY, None) != SIGNATURE:
        return NO_SETTINGS
    version = settings.get("format_version")
    if not isinstance(version, int):
        raise InputError("the result file has lost its format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"the result file has format_version {version}, and this version of precond reads"
            f" up to {FORMAT_VERSION}",
            hint="upgrade precond-cli",
        )
    return settings


class Names:
    """The paths in one result file. None is given out twice, or lies inside an array."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._arrays: set[str] = set()
        self._groups: set[str] = set()

    def claim(self, group: str | None, field: str) -> str:
        """The path at which to store this field."""
        parts = [_harmless(part) for part in (group or "").split("/") if part]
        parents = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        name = "/".join([*parts, field])
        if name in self._arrays or name in self._groups or not self._arrays.isdisjoint(parents):
            raise InputError(
                f"two results would both be stored as {name}, or one inside the other",
                where=self._path,
                hint="choose arrays with FILE:NAME, or write P alone, to a .ark file or to -",
            )
        self._arrays.add(name)
        self._groups.update(parents)
        return name


def _harmless(part: str) -> str:
    """Percent-encode what would lead out of the folder that a file is unzipped into."""
    if part in (".", ".."):
        return "%2E" * len(part)
    if part.isprintable() and "\\" not in part:
        return part
    return "".join(map(_storable, part))


def _storable(character: str) -> str:
    if character.isprintable() and character != "\\":
        return character
    return "".join(f"%{byte:02X}" for byte in name_bytes(character))


def name_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def name_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
