"""Whole lines from a UTF-8 file, plain or gzip."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from gpuemb.data.errors import DataError

CHUNK_CHARACTERS = 4 << 20
LONGEST_RECORD = 16 << 20
_HEAD_CHARACTERS = 64 << 10


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


class TextFile:
    """Every line that it returns ends in one line feed, whatever the file has."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.next_line = 1
        self._file = path.open("rb")
        self._reported_bytes = 0
        stream = gzip.GzipFile(fileobj=self._file) if starts_with(path, b"\x1f\x8b") else self._file
        # Bad bytes are let through as surrogates, so that `read_lines` can say which line holds them.
        self._text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._text.close()
        self._file.close()

    def read_head(self) -> str:
        return self.read_lines(_HEAD_CHARACTERS)

    def chunks(self) -> Iterator[tuple[int, str]]:
        """The rest of the file, as pairs of a line number and the lines from there on."""
        while True:
            first_line, text = self.next_line, self.read_lines(CHUNK_CHARACTERS)
            if not text:
                return
            yield first_line, text

    def read_lines(self, characters: int = 0) -> str:
        """That many characters and the rest of their last line; by default one line. Empty at the end."""
        try:
            text, rest = self._text.read(characters), self._text.readline(LONGEST_RECORD)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{self.path} is a damaged gzip file: {error}") from None
        text += rest
        try:
            encoded = np.frombuffer(text.encode(), np.uint8)
        except UnicodeEncodeError as error:
            line = self.next_line + text.count("\n", 0, error.start)
            raise DataError(f"{self.path}, line {line}: not UTF-8 text; save the file as UTF-8 or Parquet") from None
        self.next_line += int(np.count_nonzero(encoded == ord("\n")))  # several times faster than str.count
        if len(rest) == LONGEST_RECORD and not rest.endswith("\n"):
            raise DataError(f"{self.path}, line {self.next_line}: longer than {LONGEST_RECORD:,} characters")
        return text if text.endswith("\n") or not text else text + "\n"

    def take_progress(self) -> int:
        """Bytes of the file read since the last call."""
        before, self._reported_bytes = self._reported_bytes, self._file.tell()
        return self._reported_bytes - before
