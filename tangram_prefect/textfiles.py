"""Reads the text files that users write, however their editor saved them."""

import codecs
import gzip
import zlib
from pathlib import Path

from .errors import ConfigError
from .scheduling.resources import format_bytes

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path, limit: int) -> str:
    """The text of a plain or gzipped file of at most `limit` bytes, with newlines as \\n."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(_GZIP_MAGIC)
            too_large = not zipped and path.stat().st_size > limit
            data = b"" if too_large else (gzip.open(file) if zipped else file).read(limit + 1)  # noqa: SIM115
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{path}: the gzip data is damaged ({error})") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if too_large or len(data) > limit:
        raise ConfigError(f"{path}: larger than the limit of {format_bytes(limit)}")
    return _decode(path, data).replace("\r\n", "\n").replace("\r", "\n")


def _decode(path: Path, data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
