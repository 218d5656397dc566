"""The files that a pattern means, as users type patterns."""

import fnmatch
import re
from pathlib import Path


def match_pattern(folder: Path, pattern: str) -> list[Path]:
    """The files that `pattern` names, relative to `folder`, sorted. `*`, `?` and `[0-9]` are as in a shell."""
    found = [folder]
    for part in Path(pattern).parts:
        found = [path for place in found for path in _match_name(place, part)]
    return sorted(path for path in found if path.is_file())


def _match_name(folder: Path, pattern: str) -> list[Path]:
    """Brackets are first taken as part of a name. Letter case is ignored in a suffix, or if nothing else fits."""
    if (folder / pattern).exists():
        return [folder / pattern]
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    for fold in (_lower_suffix, str.lower):
        for form in (pattern.replace("[", "[[]"), pattern):
            fits = re.compile(fnmatch.translate(fold(form))).match
            if found := [folder / name for name in names if name[0] != "." and fits(fold(name))]:
                return found
    return []


def _lower_suffix(name: str) -> str:
    return re.sub(r"\.\w+$", lambda suffix: suffix[0].lower(), name)
