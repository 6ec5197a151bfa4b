"""What follows the colon of an address, or `--exclude`: a name, a group or a glob."""

import fnmatch
import re
from functools import cached_property

from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED

_WILDCARD = re.compile(r"(\*|\?|\[!?\]?[^\]]*\])")


def bare(name: str | None) -> str:
    """Slashes around a name don't count."""
    return (name or UNNAMED).strip("/") or "/"


class Pattern:
    """A name or a group that exists wins over the reading as a glob, as with paths.

    So a pattern should `meet` all the names of a file before it `takes` any.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip("/")
        self.may_be_glob = bool(_WILDCARD.search(self.text))
        self._taken_as_glob: str | None = None

    def meet(self, name: str | None) -> None:
        if not (self.may_be_glob and self._spells(name)):
            return
        if self._taken_as_glob:
            raise InputError(
                f"{self.text} was taken for a glob and matched {self._taken_as_glob}, "
                "but later in the stream it is a name",
                hint="read from a file, or put each of its * ? and [ in brackets, as in [[]",
            )
        self.may_be_glob = False

    def takes(self, name: str | None) -> bool:
        """A group stands for everything in it."""
        self.meet(name)
        if not self.may_be_glob:
            return self._spells(name)
        matches = fnmatch.fnmatchcase(f"{bare(name)}/", f"{self.text}/*")
        if matches:
            self._taken_as_glob = bare(name)
        return matches

    def may_lie_in(self, group: str | None) -> bool:
        """Whether it could take an array of this group, whose names are not known."""
        depth = bare(group).count("/") + 1
        beginning = "/".join(self.text.split("/")[:depth])
        if bare(group) == beginning:
            return True
        return self.may_be_glob and fnmatch.fnmatchcase(bare(group), beginning)

    def open_part(self, name: str | None) -> str | None:
        """Of a name that it takes, the part that its wildcards or its group left open."""
        if not self.text:
            return None
        if self._spells(name):
            return bare(name).removeprefix(self.text)
        match = self._with_groups.fullmatch(bare(name))
        if not match:
            return None
        *matched, in_group = match.groups(default="")
        return "*".join(matched) + in_group

    def _spells(self, name: str | None) -> bool:
        return f"{bare(name)}/".startswith(f"{self.text}/")

    @cached_property
    def _with_groups(self) -> re.Pattern[str]:
        """It captures what each wildcard matches, and then the rest of the name."""
        expression = ""
        for piece in _WILDCARD.split(self.text):
            if _WILDCARD.fullmatch(piece):
                unanchored = fnmatch.translate(piece)[:-2]
                expression += f"({unanchored})"
            else:
                expression += re.escape(piece)
        return re.compile(f"{expression}(/.*)??", re.DOTALL)
