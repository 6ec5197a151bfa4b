"""What follows the colon of an address, or `--exclude`: a name, a group or a glob."""

import fnmatch
import re
from functools import cached_property

from precond_cli.errors import InputError
from precond_cli.formats.base import UNNAMED

_WILDCARD = re.compile(r"(\*|\?|\[!?\]?[^\]]*\])")


def bare(name: str | None) -> str:
    """The name as it is compared: without slashes around it. HDF5's root stays "/"."""
    return (name or UNNAMED).strip("/") or "/"


class Pattern:
    """Text such as `w[0]` is a glob only if the file has no name or group that is written so.

    So pass all the names of a file to `notice_name` before asking which the pattern `takes`.
    A pipe's names are not known in advance, so `takes` notices each one too.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip("/")
        self.may_be_glob = bool(_WILDCARD.search(self.text))
        self._taken_as_glob: str | None = None  # The last name that it matched as a glob.

    def notice_name(self, name: str | None) -> None:
        """Stop being a glob if the text is this very name, or one of its groups."""
        if not (self.may_be_glob and self._takes_literally(name)):
            return
        if self._taken_as_glob:
            raise InputError(
                f"{self.text} was taken for a glob and matched {self._taken_as_glob}, "
                "but later in the stream it is a name",
                hint="read from a file, or put each of its * ? and [ in brackets, as in [[]",
            )
        self.may_be_glob = False

    def takes(self, name: str | None) -> bool:
        """Whether it matches this name, or a group that the name lies in."""
        self.notice_name(name)
        if not self.may_be_glob:
            return self._takes_literally(name)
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
        """The part of a name that the pattern leaves open, or None if it doesn't take the name.

        `*.grad` leaves `fc1` of `fc1.grad`, and the group `run` leaves `/fc1` of `run/fc1`.
        """
        if not self.text:
            return None
        if self._takes_literally(name):
            return bare(name).removeprefix(self.text)
        match = self._capturing_regex.fullmatch(bare(name))
        if not match:
            return None
        *by_wildcards, below_group = match.groups(default="")
        return "*".join(by_wildcards) + below_group

    def _takes_literally(self, name: str | None) -> bool:
        return f"{bare(name)}/".startswith(f"{self.text}/")

    @cached_property
    def _capturing_regex(self) -> re.Pattern[str]:
        """It captures what each wildcard matches, and then the rest of the name."""
        expression = ""
        for piece in _WILDCARD.split(self.text):
            if _WILDCARD.fullmatch(piece):
                unanchored = fnmatch.translate(piece)[:-2]  # Without the final \Z.
                expression += f"({unanchored})"
            else:
                expression += re.escape(piece)
        return re.compile(f"{expression}(/.*)??", re.DOTALL)
