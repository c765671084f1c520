"""Reading users' text files, and writing files whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from roofline.errors import RooflineError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, *, limit_mib: int) -> str:
    """A UTF-8 file's text, without a BOM and with plain line ends."""
    try:
        if Path(path).stat().st_size > limit_mib << 20:
            raise RooflineError(f"{path} is over the limit of {limit_mib} MiB for this kind of file.")
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RooflineError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise RooflineError(f"{path} is not UTF-8 text. If it is the right file, save it as UTF-8.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a draft beside `path`, which takes its place only if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise RooflineError(f"Cannot write {path}: it is a folder. Give a file name.")
    if Path(path).exists() and not Path(path).is_file():  # /dev/null or a pipe, which must not be replaced
        yield Path(path)
        return
    draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield draft
        draft.replace(target)
    except OSError as error:
        raise RooflineError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def writing_together(files: Iterable[tuple[PathLike, bytes]]) -> Iterator[None]:
    """Drafts every file. None takes its place unless all are written and the block succeeds."""
    with ExitStack() as stack:
        for path, content in files:
            stack.enter_context(replacing(path)).write_bytes(content)
        yield


def refuse_overwriting(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    read = [Path(path) for path in inputs if path is not None and Path(path).is_file()]
    written: set[Path] = set()
    for output in (Path(path) for path in outputs if path is not None):
        if output.exists() and any(output.samefile(path) for path in read):
            raise RooflineError(f"{output} is an input, and is never overwritten. Choose another name for the output.")
        if output.resolve() in written and not output.is_char_device():
            raise RooflineError(f"Two outputs are both named {output}. Give each its own file.")
        if not output.resolve().parent.is_dir():
            raise RooflineError(f"Cannot write {output}: the folder {output.parent} does not exist.")
        written.add(output.resolve())


def write_file(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_files(files: Iterable[tuple[PathLike, bytes]]) -> None:
    with writing_together(files):
        pass
