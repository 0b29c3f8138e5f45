"""How names, numbers and arrays are spelled, in both directions and without loss."""

import json
import re
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from qir.ir import Array
from qir.source import Mistake, brief

VERSION = 1

_PLAIN_NAME = re.compile(r"[A-Za-z_/][A-Za-z0-9_./]*")
_NUMBER_WORDS = ("inf", "infinity", "nan")
_ARRAY_PART = re.compile(r"[\[\],]|[^\s\[\],]+")


def is_number(word: str) -> bool:
    return word[0] in "0123456789+-." or word.lower() in _NUMBER_WORDS


def spell_name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) and not is_number(name) else spell_text(name)


def spell_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def spell_array(array: Array) -> str:
    if array.dtype.kind == "b":
        return str(array.tolist()).lower()
    if array.dtype == np.float32:
        # The fewest digits that name each float32, unless reading them by way of float64 would
        # round twice and land on its neighbour.
        short = array.astype(str).astype(np.float64)
        with np.errstate(over="ignore"):
            array = np.where(short.astype(np.float32) == array, short, array)
    return str(array.tolist())


def checksum(array: Array) -> int:
    return zlib.crc32(array.ravel().data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def read_array(text: str, offset: int) -> Array:
    """The array that balanced `text` spells: int64 if all its numbers are whole, else float64."""
    rows: Any = None
    if "#" in text:
        text = re.sub(r"#.*", lambda comment: " " * len(comment[0]), text)
    with suppress(ValueError, RecursionError):
        rows = json.loads(text)  # many times faster, and enough for most of what qir prints
    try:
        array = np.array(_read_rows(text, offset) if rows is None else rows)
    except ValueError:
        raise Mistake("the rows of this array differ in length", offset) from None
    if array.dtype.kind not in "bif":
        raise Mistake("an array holds numbers that fit 64 bits, and nothing else", offset)
    return array


def _read_rows(text: str, offset: int) -> Any:
    open_rows: list[list[Any]] = [[]]
    separated = True
    for found in _ARRAY_PART.finditer(text):
        part, at = found[0], offset + found.start()
        if part == "]":
            row = open_rows.pop()
            open_rows[-1].append(row)
        elif separated == (part == ","):
            raise Mistake(f"expected {'a number' if separated else 'a comma'} here", at)
        elif part == "[":
            open_rows.append([])
        elif part != ",":
            open_rows[-1].append(_read_number(part, at))
        separated = part in "[,"
    return open_rows[0][0]


def _read_number(word: str, offset: int) -> int | float:
    if word in ("true", "false"):
        return word == "true"
    for kind in (int, float):
        with suppress(ValueError):
            number: int | float = kind(word)
            return number
    raise Mistake(f"{brief(word)} is not a number", offset)
