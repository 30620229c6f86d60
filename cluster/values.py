"""Typed values out of the files that users write, where 3, "3" and 3.0 all mean three."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

from twostroke.cluster.errors import UserError

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def number(value: Any, what: str, low: float = -math.inf, high: float = math.inf) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise UserError(f"{what} must be a number, not {shown(value)}")
    if not low <= result <= high:
        bound = f"at least {low:g}" if result < low else f"at most {high:g}"
        raise UserError(f"{what} must be {bound}, not {result:g}")
    return result


def whole_number(value: Any, what: str, low: float = 0, high: float = 2**53) -> int:
    result = number(value, what, low, high)
    if not result.is_integer():
        raise UserError(f"{what} must be a whole number, not {shown(value)}")
    return int(result)


def switch(value: Any, what: str) -> bool:
    word = str(value).strip().casefold()
    if word not in _SWITCHES:
        raise UserError(f"{what} must be on or off, not {shown(value)}")
    return _SWITCHES[word]


def text(value: Any, what: str) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise UserError(f"{what} must be some text, not {shown(value)}")
    return str(value).strip()


def check_keys(mapping: Mapping[str, Any], known: Collection[str], source: str) -> None:
    for key in mapping:
        if key not in known:
            close = difflib.get_close_matches(key[:80], known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise UserError(f"{source}: unknown key {shown(key)}; {hint}")


def check_version(mapping: Mapping[str, Any], version: int, source: str, oldest: int | None = None) -> None:
    found, known = mapping.get("version"), range(oldest or version, version + 1)
    if found is not None and number(found, f"{source}: version") not in known:
        raise UserError(f"{source} has version {found}, but this release reads version {' or '.join(map(str, known))}")


def shown(value: Any) -> str:
    """A user's value, short and on one line."""
    return repr(value)[:80]
