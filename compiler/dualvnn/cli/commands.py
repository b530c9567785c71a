"""The subcommands. Each declares its arguments, and takes its flags from an options model."""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer

import dualvnn
from dualvnn.cli.flags import FlagSelection, expand_options
from dualvnn.options import (
    CERTIFY_SOURCE_OPTIONS,
    CalibrateOptions,
    CertifyOptions,
    FitOptions,
    Options,
    PackageOptions,
    ReportOptions,
    RunOptions,
    Settings,
)

BenchmarkArgument = Annotated[Path, typer.Argument(metavar="DIR", help="Any VNN-COMP benchmark directory, or its CSV.")]
BenchmarkOutputOption = Annotated[Path, typer.Option(metavar="DIR", help="The benchmark directory to write.")]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"dualvnn {version('dualvnn')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Certify ONNX image classifiers under blur plus noise, and compile such questions into VNN-COMP benchmarks."""


@app.command("compile")
@expand_options
def compile_benchmark(
    source_argument: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="demo, mnist_fc, oval21, sri_resnet_a, cifar100 or tinyimagenet; a VNN-COMP directory or its CSV; "
            "an .onnx file with --images; or a .toml recipe.",
        ),
    ],
    out: BenchmarkOutputOption,
    options: Options,
) -> None:
    """Write a benchmark directory."""
    print(dualvnn.compile(source_argument, out, options, progress=True).summary())


@app.command("check")
def check_benchmark(directory: Annotated[Path, typer.Argument(metavar="DIR", help="A benchmark directory.")]) -> None:
    """Check the competition's rules, the hashes, and each network against SciPy's convolution."""
    result = dualvnn.check(directory, progress=True)
    print(result.summary())
    raise typer.Exit(0 if result.passed else 1)


def _build_verifier_option(help_text: str) -> Any:
    return typer.Option("--verifier", metavar="NAME", help=help_text, rich_help_panel="Verifier")


@app.command("run")
@expand_options
def run_verifiers(
    directory: BenchmarkArgument,
    verifier: Annotated[list[str], _build_verifier_option("NAME or NAME=PATH. Repeat for several.")],
    options: RunOptions,
    settings: Settings,
) -> None:
    """Run verifiers on a benchmark, replay their counterexamples, and save the results. A rerun resumes."""
    result = dualvnn.run(directory, verifier, settings, **dict(options), progress=True)
    print(result.summary())
    raise typer.Exit(0 if result.sound else 1)


verifiers_app = typer.Typer()
app.add_typer(verifiers_app, name="verifiers")


@verifiers_app.callback(invoke_without_command=True)
@expand_options
def print_verifiers(
    context: typer.Context, settings: Annotated[Settings, FlagSelection(include=("verifiers_file",))]
) -> None:
    """List the installed verifiers, with installation hints for the others, or install one."""
    if context.invoked_subcommand:
        return
    from dualvnn.verifiers import list_verifiers

    statuses = list_verifiers(None if settings.verifiers_file is None else Path(settings.verifiers_file))
    name_width = max(len(status.name) for status in statuses)
    for status in sorted(statuses, key=lambda status: status.verifier is None):
        description = f"found    {status.verifier.entry}" if status.verifier else f"missing  {status.hint}"
        print(f"{status.name:{name_width}}  {description}")


@verifiers_app.command("install")
def install_pypi_verifier(
    name: Annotated[str, typer.Argument(metavar="NAME", help="marabou, neuralsat or vibecheck.")],
    reinstall: Annotated[bool, typer.Option("--reinstall", help="Replace a complete installation too.")] = False,
) -> None:
    """Install a verifier from PyPI in its own environment, where dualvnn finds it by name."""
    from dualvnn.verifiers.installation import install_verifier

    print(f"--verifier {name} runs the installation in {install_verifier(name, reinstall=reinstall)}")


@app.command("verify")
@expand_options
def verify_image(
    network: Annotated[
        str, typer.Argument(metavar="NET.onnx", help="A classifier; or demo, which needs no image: --seed selects one.")
    ],
    image: Annotated[Path | None, typer.Argument(metavar="IMAGE", help="An image file, or one image as .npy.")] = None,
    verifier: Annotated[
        str | None, _build_verifier_option("NAME or NAME=PATH; by default the best one that is installed.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Directory for the instance and the image; by default in generated/."),
    ] = None,
    *,
    settings: Settings,
    options: Annotated[
        Options, FlagSelection(exclude=("source", "images", "classes", "count", "vnnlib", "jobs"), supports_grids=False)
    ],
) -> None:
    """Verify one image's robustness to a perturbation set: SAT (a counterexample exists), UNSAT or TIMEOUT."""
    result = dualvnn.verify(network, image, options, verifier=verifier, settings=settings, out=out, progress=True)
    print(result.summary())
    raise typer.Exit(0 if result.verdict else 1)


@app.command("certify")
@expand_options
def certify_models(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="NET.onnx...", help="Classifiers to compare, with --images; or any source that compile takes."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Directory for the CSV, the page and the counterexamples.")],
    verifier: Annotated[
        str | None, _build_verifier_option("NAME or NAME=PATH; by default the best one that is installed.")
    ] = None,
    *,
    certify_options: CertifyOptions,
    options: Annotated[Options, FlagSelection(include=CERTIFY_SOURCE_OPTIONS)],
    settings: Settings,
) -> None:
    """Measure certified accuracy under real blur of every angle and length, plus noise. A rerun resumes."""
    result = dualvnn.certify(
        sources, out, options, verifier=verifier, settings=settings, **dict(certify_options), progress=True
    )
    print(result.summary())
    raise typer.Exit(0 if result.passed else 1)


@app.command("fit")
@expand_options
def fit_recipe(
    clean: Annotated[Path, typer.Argument(metavar="CLEAN", help="A directory of clean images, or one image.")],
    degraded: Annotated[
        Path, typer.Argument(metavar="DEGRADED", help="The degraded images, with the same file names.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.toml", help="The recipe to write. It must not exist.")],
    options: FitOptions,
) -> None:
    """Fit a recipe's kernel box and noise to pairs of clean and degraded images."""
    print(dualvnn.fit(clean, degraded, out, **dict(options), progress=True).summary())


@app.command("report")
@expand_options
def write_report(directory: BenchmarkArgument, options: ReportOptions) -> None:
    """Write an HTML report of tables, plots and counterexamples. Without results, preview each perturbation set."""
    gc.set_threshold(200_000)  # a large report allocates a million long-lived objects, so collect garbage less often
    result = dualvnn.report(directory, **dict(options), progress=True)
    print(result.summary())
    raise typer.Exit(0 if result.sound else 1)


@app.command("calibrate")
@expand_options
def calibrate_benchmark(
    source_argument: Annotated[str, typer.Argument(metavar="SOURCE", help="Any source that compile takes.")],
    out: BenchmarkOutputOption,
    verifier: Annotated[
        str | None, _build_verifier_option("NAME or NAME=PATH. The verifier that proves robustness.")
    ] = None,
    no_verifier: Annotated[
        bool,
        typer.Option("--no-verifier", metavar="", help="Use the gradient attack alone.", rich_help_panel="Verifier"),
    ] = False,
    *,
    search_options: CalibrateOptions,
    settings: Settings,
    options: Annotated[Options, FlagSelection(exclude=("jobs",))],
) -> None:
    """Write a benchmark at each image's robustness boundary, with expected results. A rerun resumes."""
    if no_verifier == (verifier is not None):
        raise dualvnn.InputError("give either --verifier NAME, for proofs, or --no-verifier, for the attack alone.")
    result = dualvnn.calibrate(
        source_argument, out, verifier, options, settings=settings, **dict(search_options), progress=True
    )
    print(result.summary())


@app.command("package")
@expand_options
def package_submission(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The pool: a directory that calibrate or compile wrote, or a built-in."),
    ],
    out: Annotated[Path, typer.Option(metavar="REPO", help="The submission's directory.")],
    options: PackageOptions,
) -> None:
    """Write a VNN-COMP submission, whose script compiles a seeded sample from the pool."""
    print(dualvnn.package(directory, out, **dict(options), progress=True).summary())
