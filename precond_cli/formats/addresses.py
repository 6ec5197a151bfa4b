"""How an input is named: FILE, FILE:NAME or `-`, perhaps after one of Kaldi's specifiers."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from precond_cli.errors import InputError, error_context

# Kaldi's words, with commas between them and a colon after them, as in "ark,s,cs:".
_SPECIFIER = re.compile(r"(?:(?:ark|scp|n?(?:o|p|s|cs|f)|[bt]|bg)(?:,|(?=:)))+:")


class Address(NamedTuple):
    path: str
    pattern: str | None = None  # A name, a group or a glob.
    specifier: str = ""  # As in "ark,t:".

    @property
    def words(self) -> list[str]:
        """Those of the specifier, such as ["ark", "t"]."""
        return self.specifier.rstrip(":").split(",")

    def __str__(self) -> str:
        if self.pattern:
            return f"{self.specifier}{self.path}:{self.pattern}"
        return self.specifier + self.path


def specifier_of(text: str) -> str:
    """The Kaldi specifier that the text begins with, or ""."""
    found = _SPECIFIER.match(text)
    if found and re.search("ark|scp", found[0]):
        return found[0]
    return ""


def parse_address(text: str, *, folders: bool = False) -> Address:
    """Paths may hold colons too, so the text is cut after the longest path that exists.

    With `folders`, a pattern may follow a folder.
    """
    if ":" not in text or os.path.lexists(text):
        return Address(text)
    colons = [at for at, character in enumerate(text) if character == ":"]
    for colon in reversed(colons):
        path = text[:colon]
        if _can_precede_pattern(path, folders=folders):
            return Address(path, pattern=text[colon + 1 :] or None)
    if specifier := specifier_of(text):
        return parse_address(text.removeprefix(specifier))._replace(specifier=specifier)
    return Address(text)


def _can_precede_pattern(path: str, *, folders: bool) -> bool:
    if path == "-":
        return True
    if not os.path.exists(path):
        return False
    return folders or not os.path.isdir(path)


def files_named(*addresses: str | None) -> list[str]:
    """The paths of the addresses that were given."""
    return [parse_address(address).path for address in addresses if address]


def is_folder(text: str) -> bool:
    return os.path.isdir(parse_address(text, folders=True).path)


def files_of(addresses: Iterable[str]) -> list[str]:
    """FOLDER stands for its files, and FOLDER:NAME for that name in each."""
    found = []
    for text in addresses:
        if not is_folder(text):
            found.append(text)
            continue
        folder = parse_address(text, folders=True)
        found += [str(folder._replace(path=path)) for path in _visible_files(folder.path)]
    return found


def _visible_files(folder: str) -> list[str]:
    with error_context(folder), os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
        paths = sorted(entry.path for entry in visible if not entry.is_dir())
        if not paths:
            raise InputError("the folder holds no files")
    return paths


def refuse_command(path: str) -> None:
    """Kaldi would run `gunzip -c x.gz |`, and write to `| gzip`."""
    text = path.strip()
    is_command = text.startswith("|") or text.endswith("|")
    if is_command and not os.path.lexists(path):
        hint = "run it yourself, and join it to precond with a pipe and -"
        raise InputError(f"{text[:80]!r} is a command, and is never run", hint=hint)
