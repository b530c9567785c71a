"""The options of every command, as pydantic models that define their flags, help, defaults and validation."""

from dualvnn.options.certify_options import CERTIFY_SOURCE_OPTIONS, CertifyOptions
from dualvnn.options.command_options import (
    CalibrateOptions,
    Device,
    FitOptions,
    PackageOptions,
    RedoPolicy,
    ReportOptions,
    RunOptions,
    Settings,
)
from dualvnn.options.compile_options import (
    BoxKind,
    ChannelOrder,
    EncodingChoice,
    Grid,
    KernelFamily,
    Layout,
    Options,
    PerturbationType,
    VnnlibVersion,
)
from dualvnn.options.fields import (
    MAX_KERNEL_SIZE,
    MAX_MAGNITUDE,
    FlagHelp,
    OptionsModel,
    Padding,
    expand_user_path,
    parse_number,
    to_absolute_path,
)

__all__ = [
    "CERTIFY_SOURCE_OPTIONS",
    "MAX_KERNEL_SIZE",
    "MAX_MAGNITUDE",
    "BoxKind",
    "CalibrateOptions",
    "CertifyOptions",
    "ChannelOrder",
    "Device",
    "EncodingChoice",
    "FitOptions",
    "FlagHelp",
    "Grid",
    "KernelFamily",
    "Layout",
    "Options",
    "OptionsModel",
    "PackageOptions",
    "Padding",
    "PerturbationType",
    "RedoPolicy",
    "ReportOptions",
    "RunOptions",
    "Settings",
    "VnnlibVersion",
    "expand_user_path",
    "parse_number",
    "to_absolute_path",
]
