"""What the tables of the experiment file have in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

BACKSLASH_HINT = "write paths with / in place of \\"


def rising(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Validates pairs of lower and upper bounds."""
    if any(low >= high for low, high in zip(values[::2], values[1::2], strict=True)):
        raise ValueError("each range must go from lower to higher")
    return values


def _portable(path: str) -> str:
    if any(character < " " for character in path):  # "cam1\frames" holds a form feed
        raise ValueError(BACKSLASH_HINT)
    return path.strip().replace("\\", "/")


Range = Annotated[tuple[float, float], AfterValidator(rising)]
PathText = Annotated[str, Field(min_length=1), AfterValidator(_portable)]


class Table(BaseModel):
    """Unknown keys and values that are not finite are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
