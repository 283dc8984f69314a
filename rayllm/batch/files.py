"""The input and output files of a batch. The output is its own record of what is done, so a kill loses nothing."""

import codecs
import fcntl
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from rayllm.api.wire import MAX_BODY_BYTES_WITH_IMAGES
from rayllm.errors import SetupError

MAX_LINE_BYTES = MAX_BODY_BYTES_WITH_IMAGES + (1 << 16)
RESULT_ID = re.compile(r"batch_req_(\d+)_([0-9a-f]{16})")
RESULT_START = b'{"id":"batch_req_'


class Failure(msgspec.Struct):
    message: str


class Result(msgspec.Struct):
    """What is read back from a line of the output, which a script or an editor may have saved again."""

    id: str
    error: Failure | None = None


class Line(NamedTuple):
    number: int  # from 1, as an editor counts
    offset: int
    text: bytes  # cut after MAX_LINE_BYTES + 1


def read_lines(path: Path, number: int = 1, offset: int = 0) -> Iterator[Line]:
    """The lines that are not blank, from the one with this number and offset."""
    with path.open("rb") as file:
        file.seek(offset)
        while text := (rest := file.readline(MAX_LINE_BYTES + 1)):
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(MAX_LINE_BYTES)
            if offset == 0 and text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise SetupError(f"{path} is in UTF-16. Save it as UTF-8.")
            if (text := text.removeprefix(codecs.BOM_UTF8)).strip():
                yield Line(number, offset, text)
            number, offset = number + 1, file.tell()


def digest_of(line: Line, model: str) -> int:
    return int.from_bytes(
        blake2b(b"%b %d %b" % (model.encode(), line.number, line.text.strip()), digest_size=8).digest()
    )


def result_id(line: Line, model: str) -> str:
    """Says which line a result answers, and with which model."""
    return f"batch_req_{line.number}_{digest_of(line, model):016x}"


@dataclass
class Done:
    """The line numbers that have a result. Results come nearly in order, so the gaps are few."""

    last: int = 0
    gaps: set[int] = field(default_factory=set)

    def add(self, number: int) -> None:
        self.gaps.update(range(self.last + 1, number))
        self.gaps.discard(number)
        self.last = max(self.last, number)

    def __contains__(self, number: int) -> bool:
        return number <= self.last and number not in self.gaps


class BatchFiles:
    """Opening them checks that any results in the output are this input's, and drops a last line that a kill tore."""

    def __init__(self, input_path: Path, output: BinaryIO, model: str) -> None:
        self.input_path = input_path
        self.output = output
        self.done = Done()  # before this run
        self.num_results = self.num_failed = self.num_lines = 0
        self.first_error: str | None = None
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {output.name}.") from None
        checksum, size = self.read_results()
        for line in read_lines(input_path):
            self.num_lines += 1
            if line.number in self.done:
                checksum -= digest_of(line, model)
        if checksum:
            raise self.mismatch()
        output.truncate(size)

    def read_results(self) -> tuple[int, int]:
        """Gives the sum of their digests, and the bytes of the whole lines."""
        checksum = size = 0
        max_number = self.input_path.stat().st_size
        self.output.seek(0)
        for line in self.output:
            is_whole = line.endswith(b"\n")
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                if not is_whole and RESULT_START.startswith(text[: len(RESULT_START)]):
                    break
                try:
                    result = msgspec.json.decode(text, type=Result)
                except ValueError:
                    raise self.mismatch() from None
                if not (match := RESULT_ID.fullmatch(result.id)) or int(match[1]) > max_number:
                    raise self.mismatch()
                if not is_whole:  # or the next result would join its line
                    break
                self.done.add(int(match[1]))
                self.count(result)
                checksum += int(match[2], 16)
            size += len(line)
        return checksum, size

    def mismatch(self) -> SetupError:
        return SetupError(
            f"{self.output.name} holds something other than these weights' results for {self.input_path}. "
            "If you have changed a line of the input, delete its result. If the hub's branch has moved, give the "
            "earlier --revision. Otherwise choose another output."
        )

    def remaining(self) -> Iterator[Line]:
        return (line for line in read_lines(self.input_path) if line.number not in self.done)

    def write(self, result: bytes) -> None:
        self.output.write(result)
        self.output.flush()
        self.count(msgspec.json.decode(result, type=Result))

    def count(self, result: Result) -> None:
        self.num_results += 1
        if result.error:
            self.num_failed += 1
            self.first_error = self.first_error or f'"{result.error.message:.500}"'
