"""Count the exported classifiers that compile, that match the SciPy reference, and that each verifier reads.

    python benchmarks/exporters.py --verifier abcrown --verifier neuralsat --verifier marabou

It requires the `exporters` extra. Each classifier of exporter_classifiers.py is compiled to a dual and a noise-only
instance. They match if `check` passes and their logits equal the framework's own on images that SciPy blurred.

A verifier reads a file if it proves a box of radius 1e-5 around the image, and it reads our instances if it proves
both. The exit status is 1 if a classifier does not match, or if a verifier reads a source but not our instances.
Exports and verifier results in --work are reused, so a run can resume, or follow one with another version of dualvnn.
"""

import argparse
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import scipy.ndimage

import dualvnn
from exporter_classifiers import IMAGE_SHAPE, ExportedClassifier, iterate_classifiers
from processes import format_markdown_table

RADIUS = 1e-5
TOLERANCE = 1e-4  # relative to the largest logit magnitude
IMAGE = np.random.default_rng(0).integers(10, 246, IMAGE_SHAPE) / 255
# Every entry of the kernel is a variable, so a dual instance's first 9 inputs are the kernel minus the identity.
KERNEL_BOX = {"lower": [[-RADIUS] * 3] * 3, "upper": [[RADIUS] * 3] * 3}

type InstanceFiles = tuple[Path, Path]  # ONNX, VNN-LIB


def to_input_tensor(image: np.ndarray, classifier: ExportedClassifier) -> np.ndarray:
    """Return the flat input of `classifier` for `image`, shape [C, H, W] in [0, 1]."""
    return np.einsum(f"chw->{classifier.layout}", image).ravel() * classifier.pixel_max


def compute_class_logits(classifier: ExportedClassifier, image: np.ndarray) -> np.ndarray:
    """Return the framework's logits for `image`, with a single logit z as [0, z]."""
    logits = classifier.compute_logits(image)
    return np.hstack([0, logits]) if logits.size == 1 else logits


def write_source_spec(classifier: ExportedClassifier, path: Path) -> None:
    """Write the robustness spec around IMAGE for the unmodified export of `classifier`."""
    center, logits = to_input_tensor(IMAGE, classifier), classifier.compute_logits(IMAGE)
    lines = [f"(declare-const X_{index} Real)" for index in range(center.size)]
    lines += [f"(declare-const Y_{index} Real)" for index in range(logits.size)]
    radius = RADIUS * classifier.pixel_max
    for index, value in enumerate(center):
        lines += [f"(assert (<= X_{index} {value + radius:.8f}))", f"(assert (>= X_{index} {value - radius:.8f}))"]
    if logits.size == 1:
        threshold = 0.5 if "sigmoid" in classifier.variant else 0.0
        lines.append(f"(assert ({'<=' if logits[0] > 0 else '>='} Y_0 {threshold}))")
    else:
        label = logits.argmax()
        disjuncts = (f"(and (>= Y_{index} Y_{label}))" for index in range(logits.size) if index != label)
        lines.append(f"(assert (or {' '.join(disjuncts)}))")
    path.write_text("\n".join(lines) + "\n")


def compile_instances(classifier: ExportedClassifier, source: Path, work: Path) -> dualvnn.Benchmark:
    """Compile the dual and the noise-only instance of the export `source`. Raises InputError if it is refused."""
    np.save(work / "image.npy", np.uint8(np.round(IMAGE * 255)))
    is_flat = classifier.exporter == "skl2onnx"
    return dualvnn.compile(
        source,
        work / "compiled" / classifier.name,
        images=work / "image.npy",
        normalise="none",
        pixel_max=classifier.pixel_max,
        noise=RADIUS,
        grid=[KERNEL_BOX, {"kernel": "none"}],
        **({"image_shape": "3x8x8", "layout": "chw"} if is_flat else {}),
    )


def measure_logit_error(classifier: ExportedClassifier, dual_path: Path, plain_path: Path) -> float:
    """Return the largest relative error of the two graphs' logit differences, on random kernels and noise."""
    rng, errors = np.random.default_rng(0), []
    dual, plain = (onnxruntime.InferenceSession(path) for path in (dual_path, plain_path))
    for _ in range(4):
        z, noise = rng.uniform(-0.1, 0.1, 9), rng.uniform(-0.05, 0.05, IMAGE_SHAPE)
        image = scipy.ndimage.convolve(IMAGE, z.reshape(1, 3, 3) + np.pad([[1]], 1), mode="nearest") + noise
        expected = compute_class_logits(classifier, image)
        padding = np.zeros(dual.get_inputs()[0].shape[1] - z.size - noise.size)
        dual_input = np.hstack([z, padding, to_input_tensor(noise, classifier)])
        for session, flat_input in ((dual, dual_input), (plain, to_input_tensor(image, classifier))):
            (data_input,) = session.get_inputs()
            actual = session.run(None, {data_input.name: np.float32(flat_input).reshape(data_input.shape)})[0].ravel()
            errors.append(np.ptp(actual - expected) / abs(expected).max())  # a common offset changes no class
    return max(errors)


def find_proved_instances(instances: list[InstanceFiles], verifier: str, work: Path) -> set[InstanceFiles]:
    """Run `verifier` on `instances`, print the reason for each failure, and return the instances that it proves."""
    directory = work / "instances"
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for path in {path for files in instances for path in files}:
        shutil.copy(path, directory)
    (directory / "instances.csv").write_text("".join(f"{net.name},{spec.name},60\n" for net, spec in instances))
    run = dualvnn.run(directory, verifier, dualvnn.Settings(memory=6), results=work / "results", redo="none")
    (validated_results,) = run.findings.values()
    proved = set()
    for files, validated in zip(instances, validated_results, strict=True):
        if validated.outcome == "unsat":
            proved.add(files)
        else:
            print(f"{verifier}, {files[0].name}: {validated.outcome}: {(validated.reason or '')[:160]}", flush=True)
    return proved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verifier", action="append", default=[], help="as for dualvnn run; repeatable")
    parser.add_argument("--work", type=Path, default=Path("generated/exporters"))
    arguments = parser.parse_args()
    logging.getLogger("dualvnn").setLevel(logging.ERROR)
    (source_directory := arguments.work / "sources").mkdir(parents=True, exist_ok=True)
    groups: dict[str, set[str]] = {}
    sources: dict[str, InstanceFiles] = {}
    compiled: dict[str, list[InstanceFiles]] = {}
    matching_names, max_error = set(), 0.0
    for classifier in iterate_classifiers():
        name = classifier.name
        groups.setdefault(classifier.exporter, set()).add(name)
        sources[name] = source, spec = source_directory / f"{name}.onnx", source_directory / f"{name}.vnnlib"
        if not spec.exists():
            classifier.export_model(source)
            onnx.checker.check_model(source)
            write_source_spec(classifier, spec)
        try:
            benchmark = compile_instances(classifier, source, arguments.work)
        except dualvnn.InputError as error:
            print(f"{name} is refused: {error}", flush=True)
            continue
        directory = benchmark.directory
        compiled[name] = [(directory / item.onnx.path, directory / item.vnnlib.path) for item in benchmark.instances]
        error = measure_logit_error(classifier, *(network for network, _ in compiled[name]))
        max_error, problems = max(max_error, error), dualvnn.check(directory).problems
        if error <= TOLERANCE and not problems:
            matching_names.add(name)
        else:
            print(f"{name} does not match: its logits differ by {error:.2g}; check reports {problems}", flush=True)

    columns = {"Classifiers": set(sources), "Compile": set(compiled), "Match": matching_names}
    failed_names = sources.keys() - matching_names
    for verifier in arguments.verifier:
        instances = [*sources.values(), *(files for pair in compiled.values() for files in pair)]
        proved = find_proved_instances(instances, verifier, arguments.work)
        read_sources = {name for name, files in sources.items() if files in proved}
        read_instances = {name for name, pair in compiled.items() if proved.issuperset(pair)}
        label = verifier.partition("=")[0]
        columns |= {
            f"{label}: source": read_sources,
            f"{label}: ours": read_instances,
            f"{label}: source only": read_sources - read_instances,
        }
        failed_names |= read_sources - read_instances
    groups["All"] = set(sources)
    rows = [[title, *(str(len(names & group)) for group in groups.values())] for title, names in columns.items()]
    print(format_markdown_table(["", *groups], rows))
    print(f"\nLargest relative logit error: {max_error:.1e}. Failed: {', '.join(sorted(failed_names)) or 'none'}.")
    sys.exit(bool(failed_names))


if __name__ == "__main__":
    main()
