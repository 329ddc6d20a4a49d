"""One dimension's value, from text that a person or a spreadsheet wrote."""

import math
import re
import unicodedata
from decimal import Decimal

from tuner.core.errors import TunerError

MAX_SIZE = 2**63 - 1
MAX_CHARACTERS = 200

_NUMERIC = re.compile(r"[-+]?[.,]?[0-9][0-9.,_' ]*(?:e[-+]?[0-9]+)?", re.IGNORECASE)
_PLAIN = re.compile(r"(?P<whole>[0-9]*)(?:[.,](?P<fraction>[0-9]*))?(?:e(?P<power>[-+]?[0-9]{1,3}))?", re.IGNORECASE)
_GROUPED = re.compile(r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[.,_' ])[0-9]{3}(?:(?P=mark)[0-9]{3})*)(?P<rest>[.,][0-9]*)?")
_AMBIGUOUS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_ABBREVIATED = re.compile(r"[0-9.]+ ?[kmg]i?", re.IGNORECASE)
# What a spreadsheet or a data frame leaves where it has no number.
NO_NUMBER = re.compile(r"[-+]?(?:nan|inf|infinity)|n/a|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)
_LOOKALIKES = str.maketrans("\u2212\u2013\u2019", "--'", "\u200b\ufeff")


def clean(text: str) -> str:
    """Without the padding, odd spaces and lookalike signs that pasting brings."""
    return unicodedata.normalize("NFKC", text).translate(_LOOKALIKES).strip()


def is_number(text: str) -> bool:
    """Whether cleaned text is meant as a number, good or bad."""
    return _NUMERIC.fullmatch(text) is not None


def parse_dimension(name: str, value: object) -> bool | int | str:
    """A size, flag or word, from text or from a JSON or TOML value."""
    if isinstance(value, bool):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return _size(name, Decimal(value), value)
    if not isinstance(value, str):
        raise TunerError(f"{name} is {value!r:.60}; a shape holds whole numbers, true, false and words")
    if len(value) > MAX_CHARACTERS:
        raise TunerError(f"{name} is longer than {MAX_CHARACTERS} characters")
    text = clean(value)
    if not text:
        raise TunerError(f"{name} has no value")
    if NO_NUMBER.fullmatch(text):
        raise TunerError(f"{name} is {text}, where a value should be")
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _ABBREVIATED.fullmatch(text):
        raise TunerError(f"{name} is {text}, which may count in 1000s or in 1024s; write the number out")
    if is_number(text):
        return _size(name, _number(name, text), text)
    if not text.isprintable():
        raise TunerError(f"{name} is {value!r}, which holds a character that cannot be printed")
    return value.strip()


def _number(name: str, text: str) -> Decimal:
    sign, digits = (text[0], text[1:]) if text[0] in "+-" else ("", text)
    if _AMBIGUOUS.fullmatch(digits):
        meant = re.sub("[.,]", "", text)
        raise TunerError(f"{name} is {text}, which may be a fraction or {meant}; write it without a separator")
    grouped = _GROUPED.fullmatch(digits)
    if grouped and not (grouped["rest"] or "").startswith(grouped["mark"]):
        digits = grouped["whole"].replace(grouped["mark"], "") + (grouped["rest"] or "")
    plain = _PLAIN.fullmatch(digits)
    if not plain:
        raise TunerError(f"{name} is {text}, which is not one number")
    fraction, power = plain["fraction"] or "", int(plain["power"] or 0)
    if fraction and power > len(fraction):  # how a spreadsheet shows 1048576 in a narrow column: 1.05E+06
        raise TunerError(f"{name} is {text}, which may have lost digits; write the number out")
    return Decimal(f"{sign}0{plain['whole']}.{fraction}0e{power}")


def _size(name: str, number: Decimal, written: object) -> int:
    if number.copy_abs() > MAX_SIZE:
        raise TunerError(f"{name} is larger than the limit of 2^63 - 1")
    if number < 0:
        raise TunerError(f"{name} is {written}; a size cannot be negative")
    if number != int(number):
        raise TunerError(f"{name} is {written}; a size is a whole number")
    return int(number)
