"""Reads users' files, and writes files whole or not at all. A file that was read is never written.

That rule holds within one operation: a command, or a call of a `tracked` function. Readers report each file to
`note_read`, and all writing goes through `replacing`. A result remembers what was read for it, so the rule also
holds when it is saved later. Nothing else outlives the operation, so the next one may replace this one's inputs.
"""

import functools
import io
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

from roofline.errors import RooflineError

PathLike = str | os.PathLike[str]
_Identity = tuple[int, int] | str
_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


@dataclass
class _Operation:
    read: dict[_Identity, Path] = field(default_factory=dict)
    to_write: dict[_Identity, PathLike] = field(default_factory=dict)


_operation: ContextVar[_Operation | None] = ContextVar("operation", default=None)


class FromFiles:
    """A base for what a `tracked` function returns. The paths are no field, so they reach no report."""

    __slots__ = ("_files_read",)

    @property
    def files_read(self) -> tuple[Path, ...]:
        return getattr(self, "_files_read", ())


@contextmanager
def tracking() -> Iterator[_Operation]:
    """Starts an operation, or joins the one that is under way."""
    operation = _operation.get() or _Operation()
    token = _operation.set(operation)
    try:
        yield operation
    finally:
        _operation.reset(token)


def tracked(function: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Makes each call an operation. For the functions of the Python API."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Returned:
        with tracking():
            return with_files_read(function(*arguments, **options))

    return call


def with_files_read(result: _Returned) -> _Returned:
    """Lets a result remember what the operation has read so far."""
    operation = _operation.get()
    if operation and isinstance(result, FromFiles):
        object.__setattr__(result, "_files_read", tuple(operation.read.values()))
    return result


def note_read(*paths: PathLike) -> None:
    """Reports inputs, whether or not they are opened."""
    operation = _operation.get()
    if operation is None:
        return
    for path in paths:
        identity = _identity(path)
        if identity in operation.to_write:
            raise _overwriting(operation.to_write[identity])
        operation.read[identity] = Path(path).absolute()


def will_write(*paths: PathLike | None) -> None:
    """Announces outputs, each once, so that a slip in a name is refused before any long work."""
    with tracking() as operation:
        for path in paths:
            if path is None or _is_stream(path):
                continue
            _check_destination(path)
            if _identity(path) in operation.to_write:
                raise RooflineError(f"Two outputs are both named {path}. Give each its own file.")
            operation.to_write[_identity(path)] = path


def _identity(path: PathLike) -> _Identity:
    """The same for every link to one file. A file that is absent, as weights may be, goes by its name."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _is_stream(path: PathLike) -> bool:
    """Such as /dev/null or a pipe, which is written to and never replaced."""
    try:
        return Path(path).is_char_device() or Path(path).is_fifo()
    except OSError as error:
        raise RooflineError(f"Cannot write {path}: {error.strerror}.") from error


def _check_destination(path: PathLike) -> None:
    operation = _operation.get()
    if operation and _identity(path) in operation.read:
        raise _overwriting(path)
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise RooflineError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not target.parent.is_dir():
        raise RooflineError(f"Cannot write {path}: the folder {Path(path).parent} does not exist.")


def _overwriting(path: PathLike) -> RooflineError:
    return RooflineError(f"{path} is an input, and is never overwritten. Choose another name for the output.")


def read_text(path: PathLike, *, limit_mib: int) -> str:
    """A UTF-8 or UTF-16 file's text, without a BOM and with plain line ends."""
    note_read(path)
    try:
        with Path(path).open("rb") as file:
            data = file.read((limit_mib << 20) + 1) if Path(path).stat().st_size <= limit_mib << 20 else None
        if data is None or len(data) > limit_mib << 20:
            raise RooflineError(f"{path} is over the limit of {limit_mib} MiB for this kind of file.")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise RooflineError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise RooflineError(f"{path} is not UTF-8 text. If it is the right file, save it as UTF-8.") from error


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """SIGTERM unwinds the stack, so that temporary files are removed. A program's own handler stays in force."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a draft beside `path`, which takes its place and its mode only if the block succeeds."""
    try:
        if _is_stream(path):
            yield Path(path)
            return
        _check_destination(path)
        if operation := _operation.get():
            operation.to_write.pop(_identity(path), None)  # from now on it may be read back
        with exiting_on_sigterm(), _drafting(Path(os.path.realpath(path))) as draft:
            yield draft
    except OSError as error:
        raise RooflineError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".draft-{os.urandom(6).hex()}{target.suffix}")
    try:
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_together(files: Iterable[tuple[PathLike, bytes]]) -> Iterator[None]:
    """Drafts every file. None takes its place unless all are written and the block succeeds."""
    with ExitStack() as stack:
        for path, content in files:
            stack.enter_context(replacing(path)).write_bytes(content)
        yield


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RooflineError(f"Cannot make the folder {folder}: {error.strerror}.") from error


def write_file(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_files(files: Iterable[tuple[PathLike, bytes]]) -> None:
    with writing_together(files):
        pass


def write_standard_output(content: str | bytes) -> None:
    try:
        if isinstance(content, str):
            sys.stdout.write(content)
        else:
            sys.stdout.buffer.write(content)
        sys.stdout.flush()
    except OSError as error:
        raise RooflineError(f"Cannot write to standard output: {error.strerror}.") from error
