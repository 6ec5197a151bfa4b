"""How an input is named: FILE, FILE:NAME or `-`, perhaps after one of Kaldi's specifiers."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from precond_cli.errors import InputError, error_context

_SPECIFIER = re.compile(r"(?:(?:ark|scp|n?(?:o|p|s|cs|f)|[bt]|bg)(?:,|(?=:)))+:")


class Address(NamedTuple):
    path: str
    pattern: str | None = None  # A name, a group or a glob.
    specifier: str = ""  # As in "ark,t:".

    @property
    def words(self) -> list[str]:
        return self.specifier.rstrip(":").split(",")

    def __str__(self) -> str:
        if self.pattern:
            return f"{self.specifier}{self.path}:{self.pattern}"
        return self.specifier + self.path


def specifier_of(text: str) -> str:
    found = _SPECIFIER.match(text)
    return found[0] if found and re.search("ark|scp", found[0]) else ""


def parse_address(text: str, *, folders: bool = False) -> Address:
    """The longest path that exists wins. With `folders`, a pattern may follow a folder."""
    if ":" not in text or os.path.lexists(text):
        return Address(text)
    for colon in reversed([at for at, character in enumerate(text) if character == ":"]):
        path = text[:colon]
        if path == "-" or (os.path.exists(path) and (folders or not os.path.isdir(path))):
            return Address(path, text[colon + 1 :] or None)
    if specifier := specifier_of(text):
        return parse_address(text.removeprefix(specifier))._replace(specifier=specifier)
    return Address(text)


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
        with error_context(folder.path), os.scandir(folder.path) as entries:
            paths = sorted(e.path for e in entries if not (e.name.startswith(".") or e.is_dir()))
            if not paths:
                raise InputError("the folder holds no files")
        found += (str(folder._replace(path=path)) for path in paths)
    return found


def refuse_command(path: str) -> None:
    """Kaldi would run `gunzip -c x.gz |`, and write to `| gzip`."""
    if "|" in (path.strip()[:1], path.strip()[-1:]) and not os.path.lexists(path):
        hint = "run it yourself, and join it to precond with a pipe and -"
        raise InputError(f"{path.strip()[:80]!r} is a command, and is never run", hint=hint)
