"""The options of `compile`, defined once for the command line, recipes, the Python API and the manifest."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults, and ruff cannot see that OptionsModel is a BaseModel

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, override

from pydantic import BeforeValidator, Field, model_validator

from dualvnn.errors import InputError
from dualvnn.normalisations import NORMALISATIONS
from dualvnn.options.fields import (
    AS_LIST,
    DEFAULT_KERNEL_SIZE,
    MAX_MAGNITUDE,
    MAX_TIMEOUT,
    NOT_BLANK,
    PER_CHANNEL,
    FlagHelp,
    ImageShapeOption,
    Integer,
    JobCount,
    KernelMatrix,
    KernelSize,
    NonNegativeNumber,
    Number,
    OptionsModel,
    Padding,
    PositiveInteger,
    UserPath,
    require_choice,
)

Layout = Literal["chw", "hwc", "cwh", "whc"]
ChannelOrder = Literal["rgb", "bgr"]
KernelFamily = Literal["universal", "restricted"]
PerturbationType = Literal["noise", "restricted", "universal", "dual"]
BoxKind = Literal["cover", "paper"]
EncodingChoice = Literal["auto", "dense", "split", "fused"]
VnnlibVersion = Literal["1.0", "2.0"]
_TextOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


class Grid(OptionsModel):
    """The Cartesian product of the listed kernels (by size, family and strength) or blurs, noises and coverages."""

    kernel: Annotated[
        list[_TextOrPath],
        AS_LIST,
        FlagHelp(
            "Kernel",
            "KERNEL",
            "motion:A, motion:A-B, box, defocus, gaussian[:SIGMA], sharpen, random:F, FILE.npy, FILE.csv, "
            "identity or none. Join several with +.",
            is_grid_axis=True,
        ),
    ] = ["motion:0-45"]
    kernel_size: Annotated[
        list[KernelSize],
        AS_LIST,
        FlagHelp("Kernel", "K", "Side of a named kernel; odd.", is_grid_axis=True),
    ] = [DEFAULT_KERNEL_SIZE]
    strength: Annotated[
        list[NonNegativeNumber],
        AS_LIST,
        FlagHelp("Kernel", "T", "Blend weight t in Id + t (K - Id).", is_grid_axis=True),
    ] = [1.0]
    family: Annotated[
        list[Annotated[KernelFamily, require_choice(*get_args(KernelFamily))]],
        AS_LIST,
        FlagHelp("Kernel", "NAME", "universal: a variable per entry. restricted: one per kernel.", is_grid_axis=True),
    ] = ["universal"]
    box: Annotated[
        Annotated[BoxKind, require_choice(*get_args(BoxKind))] | None,
        FlagHelp("Kernel", "NAME", "cover (the default) contains the identity and every named kernel; paper is Eq. 6."),
    ] = None
    radius: Annotated[
        NonNegativeNumber | None, FlagHelp("Kernel", "E", "Use the box of this radius around one kernel instead.")
    ] = None
    lower: KernelMatrix | None = None
    upper: KernelMatrix | None = None
    keep_brightness: Annotated[bool, FlagHelp("Kernel", "", "Make every kernel in the set sum to 1.")] = False
    blur: Annotated[
        Annotated[list[_TextOrPath], AS_LIST] | None,
        FlagHelp(
            "Kernel",
            "BLUR",
            "For compile, real blurs in place of the options above: motion:length=L, optionally with ,angle=A-B; "
            "gaussian:sigma=S; defocus:radius=R; or FILE.npy. Join several with +.",
            is_grid_axis=True,
        ),
    ] = None
    tiles: Annotated[
        PositiveInteger | None,
        FlagHelp("Kernel", "N", "Cover each --blur with N instances for each image; by default 1."),
    ] = None
    padding: Annotated[
        Padding, require_choice(*get_args(Padding)), FlagHelp("Kernel", "NAME", "At the border: edge, reflect or zero.")
    ] = "edge"
    noise: Annotated[
        list[NonNegativeNumber],
        AS_LIST,
        FlagHelp("Noise", "E", "Per-pixel noise, as a fraction of the range.", is_grid_axis=True),
    ] = [1 / 255]
    coverage: Annotated[
        list[Annotated[NonNegativeNumber, Field(le=1)]],
        AS_LIST,
        FlagHelp("Noise", "F", "Seeded fraction of the inputs that get noise.", is_grid_axis=True),
    ] = [1.0]
    also: Annotated[
        Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] | None,
        FlagHelp(
            "Degradations",
            "NAME:AMOUNT",
            "Add brightness, contrast, cast, haze, bias or shift, as in brightness:0.1, or jpeg:QUALITY. "
            "Repeat to combine several in one set.",
            is_list=True,
        ),
    ] = None
    clip: Annotated[bool, FlagHelp("Degradations", "", "Clip pixels to their valid range, inside the graph.")] = False

    @model_validator(mode="before")
    @classmethod
    def _normalise_option_names(cls, values: Any) -> Any:
        """Replace hyphens with underscores in the keys of `values`."""
        if not isinstance(values, Mapping):
            return values
        normalised_values = {str(key).replace("-", "_"): value for key, value in values.items()}
        if len(normalised_values) < len(values):
            raise ValueError("one option is spelt both with - and with _. Keep one")
        return normalised_values

    @classmethod
    @override
    def _format_unknown_option(cls, name: str, *, in_grid: bool, in_recipe: bool) -> str:
        if name in Options.model_fields:  # a top-level option was passed to a grid
            hint = "Move it above the first [[grid]]." if in_recipe else "Give it to Options or compile, not to a Grid."
            return f"'{name.replace('_', '-')}' applies to all grids. {hint}"
        if in_grid:
            return Grid._format_unknown_option(name, in_grid=False, in_recipe=in_recipe)
        return super()._format_unknown_option(name, in_grid=in_grid, in_recipe=in_recipe)


class Options(Grid):
    """All options of `compile`. The inherited `Grid` fields are the defaults for each entry of `grid`."""

    source: Annotated[
        str | UserPath | None,
        Field(union_mode="left_to_right"),
        NOT_BLANK,
        FlagHelp("Images", "PATH", "A local copy to use in place of a built-in's download or a recipe's source."),
    ] = None
    images: Annotated[
        UserPath | None,
        FlagHelp("Images", "PATH", "For an .onnx file: an image, directory, CSV, .npy, .npz or VNN-COMP directory."),
    ] = None
    classes: Annotated[UserPath | None, FlagHelp("Images", "FILE", "Maps class names to indexes.")] = None
    count: Annotated[PositiveInteger | None, FlagHelp("Images", "N", "Use a seeded sample of N images, not all.")] = (
        None
    )
    seed: Annotated[Integer, FlagHelp("Images", "N", "Seeds the sample, noise masks and random kernels.")] = 0

    layout: Annotated[
        Annotated[Layout, require_choice(*get_args(Layout))] | None,
        FlagHelp("Input format", "ORDER", "Axis order of the input: chw, hwc, cwh or whc."),
    ] = None
    image_shape: Annotated[
        ImageShapeOption | None,
        FlagHelp("Input format", "CxHxW", "Such as 3x32x32, for a flat or variable-size input."),
    ] = None
    mean: Annotated[
        Annotated[list[Number], PER_CHANNEL] | None,
        FlagHelp("Input format", "A,B,C", "The input is (pixel - mean) / std."),
    ] = None
    std: Annotated[
        Annotated[list[Annotated[Number, Field(ge=1 / MAX_MAGNITUDE)]], PER_CHANNEL] | None,
        FlagHelp("Input format", "A,B,C", "The standard deviation; use with --mean."),
    ] = None
    normalise: Annotated[
        Annotated[str, require_choice(*NORMALISATIONS)] | None,
        FlagHelp("Input format", "NAME", f"A known mean and std: {', '.join(NORMALISATIONS)}."),
    ] = None
    pixel_max: Annotated[
        Annotated[Number, Field(gt=0)] | None,
        FlagHelp("Input format", "N", "The maximum pixel value before normalising: 1 (the default) or 255."),
    ] = None
    channels: Annotated[
        ChannelOrder, require_choice(*get_args(ChannelOrder)), FlagHelp("Input format", "ORDER", "rgb or bgr.")
    ] = "rgb"
    raw: Annotated[
        bool, FlagHelp("Input format", "", "Perturb the input tensor, not the pixels, as the paper's code does.")
    ] = False
    output: Annotated[
        str | None,
        NOT_BLANK,
        FlagHelp("Input format", "NAME", "The network's output with the class scores, if several could be."),
    ] = None

    encoding: Annotated[
        EncodingChoice,
        require_choice(*get_args(EncodingChoice)),
        FlagHelp("Output", "NAME", "auto, dense, split or fused."),
    ] = "auto"
    vnnlib: Annotated[
        VnnlibVersion, require_choice(*get_args(VnnlibVersion)), FlagHelp("Output", "VERSION", "1.0 or 2.0.")
    ] = "1.0"
    timeout: Annotated[
        PositiveInteger,
        Field(le=MAX_TIMEOUT),
        FlagHelp("Output", "SECONDS", "Each instance's timeout in instances.csv."),
    ] = 30
    jobs: Annotated[
        JobCount | None,
        FlagHelp("Output", "N", "Instances written concurrently; by default one per core, up to 4."),
    ] = None

    scales: UserPath | None = None  # a table of falsification scales for the sets of `grid`
    # For each type, the fraction of the falsification scale that proofs tend to reach
    provable: dict[PerturbationType, Annotated[Number, Field(gt=0, lt=1)]] | None = None
    grid: Annotated[list[Grid], AS_LIST] = []

    @model_validator(mode="after")
    def _require_clip_compatibility(self) -> Self:
        if self.clip or any(grid.clip for grid in self.grid):
            if self.raw:
                raise InputError("--clip needs a pixel range, which --raw does not define. Drop one.")
            if self.encoding == "fused":
                raise InputError(
                    "--clip acts on the image, which --encoding fused never computes. Use --encoding auto."
                )
        return self

    @classmethod
    def merge_overrides(cls, options: Options | None, overrides: Mapping[str, Any]) -> Self:
        """Return the explicitly set fields of `options`, updated with the `overrides` that are not None."""
        explicit_options = options.get_explicit_options() if options else {}
        return cls.from_mapping(
            explicit_options | {name: value for name, value in overrides.items() if value is not None}
        )

    def get_explicit_options(self) -> dict[str, Any]:
        """Return the explicitly set options by field name, omitting those that were left unset."""
        return {name: getattr(self, name) for name in Options.model_fields if name in self.model_fields_set}

    def resolve_grids(self) -> list[Grid]:
        """Return each entry of `grid` with its unset fields taken from these options; one grid if `grid` is empty."""
        grid_defaults = {
            name: value for name, value in self.get_explicit_options().items() if name in Grid.model_fields
        }
        return [Grid(**grid_defaults | grid.model_dump(exclude_unset=True)) for grid in self.grid or [Grid()]]
