"""Units of length, however they are spelt."""

import re

from aipr_jax.errors import InputError

METRES = {"km": 1e3, "m": 1.0, "dm": 0.1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "nm": 1e-9, "in": 0.0254, "ft": 0.3048}
_PREFIXES = {"km": "kilo", "m": "", "dm": "de[cz]i", "cm": "[cz]enti", "mm": "mill?i", "um": "mi[ck]ro", "nm": "nano"}
_SPELLINGS = {name: f"{prefix}m[eè]t(er|re|ro)s?" for name, prefix in _PREFIXES.items()}
_SPELLINGS |= {"um": _SPELLINGS["um"] + "|[µμ]m|mum|microns?", "in": 'inch(es)?|zoll|"', "ft": "foot|feet"}


def unit_name(name: str) -> str:
    """The key in `METRES` for a unit of length, such as "mm" for "Millimetres". Any other name stays as it is."""
    plain = re.sub(r"[\s.\-\[\]()]", "", name).lower()
    return next((own for own, words in _SPELLINGS.items() if re.fullmatch(f"{own}|{words}", plain)), name.strip())


def unit_factor(own: str, wanted: str) -> float:
    """What a length in the unit `own` is multiplied by, to be in the unit `wanted`."""
    own, wanted = unit_name(own), unit_name(wanted)
    if own == wanted:
        return 1.0
    if own not in METRES or wanted not in METRES:
        raise InputError(f"it is in {own!r}, which cannot be converted to {wanted!r}; use one of {', '.join(METRES)}")
    return METRES[own] / METRES[wanted]
