"""Orders frames as a camera's `order` key says, where the names alone do not tell."""

import re
from collections.abc import Sequence
from pathlib import Path

from aipr_jax.errors import InputError
from aipr_jax.io.names import FrameName, in_order, natural_order

Order = str | tuple[str, ...]
WORDS = ("rising", "falling", "alphabetical")
_FIELDS = {"{frame}": r"(?<!\d)(?P<frame>-?\d{1,30})(?!\d)", "{exposure}": r"(?P<exposure>[^\W_]+)", "*": ".*?"}


def check_order(order: object) -> Order:
    """The key's value, tidied. Raises `ValueError` if it is none of its three kinds."""
    if isinstance(order, list | tuple) and order and all(isinstance(name, str) for name in order):
        return tuple(name.strip().replace("\\", "/") for name in order)
    if isinstance(order, str):
        text = order.strip().rstrip(".").lower().replace("\\", "/")
        if text in WORDS or (text.count("{frame}") == 1 and text.count("{exposure}") < 2 and text.count("*") < 5):
            return text
    raise ValueError(
        'write "rising", "falling", "alphabetical", a name with {frame} in it such as "*_{frame}_*", or a list of names'
    )


def order_as_stated(paths: Sequence[Path], order: Order) -> dict[Path, FrameName]:
    """The files in order of time, each with its number."""
    if not isinstance(order, str):
        return _as_listed(paths, order)
    if order not in WORDS:
        return _by_template(paths, order)
    paths = sorted(paths, key=Path.as_posix if order == "alphabetical" else lambda p: natural_order(str(p).lower()))
    parts = [natural_order(str(path).lower()) for path in paths]
    changing = [column for column in zip(*parts, strict=False) if len(set(column)) > 1]
    is_counted = order != "alphabetical" and len(changing) == 1 and isinstance(changing[0][0], int)
    numbers = map(int, changing[0] if is_counted else range(len(paths)))  # a counter shows its gaps
    return in_order(paths, [FrameName(-number if order == "falling" else number) for number in numbers])


def _tail(path: Path, like: str) -> str:
    """As many of the path's last parts as `like` has."""
    return "/".join(path.parts[-1 - like.count("/") :])


def _as_listed(paths: Sequence[Path], names: Sequence[str]) -> dict[Path, FrameName]:
    known: dict[str, list[Path]] = {}
    for path in paths:
        known.setdefault(_tail(path, names[0]), []).append(path)
    listed: dict[Path, FrameName] = {}
    for place, name in enumerate(names):
        if len(found := known.get(name, [])) != 1:
            raise InputError(f"`order` lists {name!r}, the name of {len(found)} of the files such as {paths[0]}")
        if listed.setdefault(found[0], FrameName(place)).number != place:
            raise InputError(f"`order` lists {found[0]} twice")
    return listed


def _by_template(paths: Sequence[Path], template: str) -> dict[Path, FrameName]:
    pieces = re.split(r"(\{frame\}|\{exposure\}|\*)", template)
    form = re.compile("".join(_FIELDS.get(piece, re.escape(piece)) for piece in pieces) + r"(\.\w+)?")
    fields = []
    for path in paths:
        if not (match := form.fullmatch(_tail(path, template).lower())):
            raise InputError(f"{path}: its name does not fit order = {template!r}; * stands for any text")
        fields.append((int(match["frame"]), match.groupdict().get("exposure", "")))
    kinds = sorted({exposure for _, exposure in fields}, key=natural_order)
    letters = {kind: kind and chr(ord("a") + i) for i, kind in enumerate(kinds)}
    return in_order(paths, [FrameName(number, letters[exposure]) for number, exposure in fields])
