"""Reading users' text files, and writing files whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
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
    if target.exists() and not target.is_file():
        raise RooflineError(f"Cannot write {path}: it is not a plain file. Give a file name.")
    draft = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        yield draft
        draft.replace(target)
    except OSError as error:
        raise RooflineError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write_file(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
