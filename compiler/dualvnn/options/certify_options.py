"""The options of `certify`, apart from the verifier's `Settings` and the image options of `compile`."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults, and ruff cannot see that OptionsModel is a BaseModel

from pathlib import Path
from typing import Annotated, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from dualvnn.errors import InputError
from dualvnn.options.fields import (
    AS_LIST,
    MAX_TIMEOUT,
    FlagHelp,
    JobCount,
    NonNegativeNumber,
    OptionsModel,
    Padding,
    require_choice,
)

# The fields of `Options` that `certify` takes.
CERTIFY_SOURCE_OPTIONS = (
    *("source", "images", "classes", "count", "seed"),
    *("layout", "image_shape", "mean", "std", "normalise", "pixel_max", "channels", "raw", "output"),
)


class CertifyOptions(OptionsModel):
    """The blur sets and noise radii to certify against, and the resources for doing so."""

    blur: Annotated[
        list[Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]],
        AS_LIST,
        FlagHelp(
            "Blur",
            "BLUR",
            "Required: motion:length=L, optionally with ,angle=A-B; gaussian:sigma=S; defocus:radius=R; or FILE.npy. "
            "Join several with +. Repeat for a grid.",
            is_list=True,
        ),
    ] = []
    noise: Annotated[
        list[NonNegativeNumber],
        AS_LIST,
        FlagHelp("Blur", "E", "Per-pixel noise, as a fraction of the range. Repeat for a grid.", is_list=True),
    ] = [1 / 255]
    padding: Annotated[
        Padding, require_choice(*get_args(Padding)), FlagHelp("Blur", "NAME", "At the border: edge, reflect or zero.")
    ] = "edge"
    budget: Annotated[
        float,
        Field(ge=0, le=MAX_TIMEOUT),
        FlagHelp(None, "SECONDS", "The time for each model, image and set, over all runs. 0 runs no verifier."),
    ] = 60
    min_certified: Annotated[
        Annotated[float, Field(ge=0, le=1)] | None,
        FlagHelp(
            None, "F", "Exit with 1 if a certified accuracy is below F.", hint="Give a fraction, such as 0.8 for 80%."
        ),
    ] = None
    attack: Annotated[
        bool, FlagHelp(None, "", "Attack the noise with torch, if it is installed.", flag="--attack/--no-attack")
    ] = True
    jobs: Annotated[JobCount, FlagHelp("Verifier", "N", "Images certified concurrently per machine.")] = 1
    scheduler: Annotated[str | None, FlagHelp("Verifier", "ADDRESS", "Run on this dask cluster.")] = None

    @model_validator(mode="after")
    def _require_blur(self) -> Self:
        if not self.blur:
            raise InputError("certify needs a blur. Give one, such as --blur motion:length=4.")
        return self
