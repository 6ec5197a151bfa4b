"""Text of any length, read in pieces of whole lines, as often as is needed."""

import codecs
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precond_cli.errors import InputError
from precond_cli.formats.storage.files import PIECE, Readable, read_bytes
from precond_cli.formats.storage.scratch import Spool
from precond_cli.formats.storage.source import MemoryLimit, Source

MOST_PIPED_BYTES = 256 << 20
_BYTES_AT_ONCE = 1 << 17  # As a list of short lines, they take ten times the room.
_MEMORY_PER_CHARACTER = 40  # Of a line that has been split into cells of one digit.


@dataclass(frozen=True)
class Text:
    """The UTF-8 text between two offsets."""

    data: Readable
    start: int
    stop: int
    memory: MemoryLimit

    def pieces(self, errors: str = "strict") -> Iterator[str]:
        """Each is one line or more, with "\\n" between them, however the file ends its lines."""
        utf8 = codecs.getincrementaldecoder("utf-8-sig")(errors)
        decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        begun = ""  # The line that is not complete yet.
        for offset in range(self.start, self.stop, _BYTES_AT_ONCE):
            count = min(_BYTES_AT_ONCE, self.stop - offset)
            is_last = offset + count == self.stop
            try:
                decoded = decoder.decode(read_bytes(self.data, offset, count), final=is_last)
            except UnicodeDecodeError:
                raise InputError("this text is not UTF-8", hint="save it as UTF-8") from None
            if is_last:
                yield (begun + decoded).removesuffix("\n")
            elif "\n" in decoded:
                lines, _, rest = decoded.rpartition("\n")
                yield begun + lines
                begun = rest
            else:
                begun += decoded
                what = f"a line of {len(begun):,} characters or more"
                self.memory.require(_MEMORY_PER_CHARACTER * len(begun), what)

    def lines(self, errors: str = "strict") -> Iterator[str]:
        for piece in self.pieces(errors):
            yield from piece.split("\n")


def strings_of(parts: Iterable[list[str]]) -> NDArray[Any]:
    """All the strings as one array, where a short one takes a quarter of the room of Python's."""
    dtype = np.dtypes.StringDType()
    arrays = [np.array(part, dtype) for part in parts]
    return np.concatenate(arrays) if arrays else np.array([], dtype)


def remaining_text(source: Source) -> Text:
    """The text from the cursor to the end. A pipe's is copied, so that it can be read again."""
    if source.data.seekable:
        return Text(source.data, source.position, source.whole_file().size, source.memory)
    copy = Spool()
    while piece := source.read_up_to(PIECE):
        _append_within_limit(copy, piece, start=0)
    return Text(copy, 0, copy.size, source.memory)


def text_before(source: Source, mark: bytes) -> Text | None:
    """The text from the cursor to the mark, which is one byte. None if the input ends first.

    The cursor moves past the mark. A pipe's text is copied, so that it can be read again.
    """
    copy = None
    data, start = source.data, source.position
    if not source.data.seekable:
        copy = source.spool()
        data, start = copy, copy.size
    length = 0
    while piece := source.read_through(mark):
        before = piece.removesuffix(mark)
        length += len(before)
        if copy is not None:
            _append_within_limit(copy, before, start)
        if piece.endswith(mark):
            return Text(data, start, start + length, source.memory)
    return None


def _append_within_limit(copy: Spool, piece: bytes, start: int) -> None:
    """A small gzip file can unpack to more than any disk holds."""
    if copy.size - start + len(piece) > MOST_PIPED_BYTES:
        raise InputError(
            f"from a pipe or gzip, the text of one table or matrix is limited to "
            f"{MOST_PIPED_BYTES >> 20} MB, and this has not ended by then",
            hint="unpack it to a file, or save it in a binary format",
        )
    copy.append(piece)
