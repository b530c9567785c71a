"""Compare `certify` with n2v on gaussian:sigma=1, with reflect padding and no noise.

    python benchmarks/certify_n2v.py DATA N2V_PYTHON --verifier abcrown

N2V_PYTHON is the interpreter of an environment with github.com/sammsaski/n2v. Each program gets --budget seconds for an
image, and neither's start-up is timed. The exit status is 1 if verdicts conflict or an audit fails.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import dualvnn
from certify_audit import count_audit_failures, load_row_images
from dualvnn.graphs.prepared_network import PreparedNetwork
from processes import format_markdown_table
from sampling import create_settings, create_verifier_parser

HEADER = ["Benchmark", "Images", "certify: proved / falsified", "n2v: proved / falsified", "certify, s", "n2v, s"]
HEADER += ["Ratio", "Ratio on images that both prove", "Conflicts and audit failures", "Load"]
N2V_STATUSES = {"UNSAT": "certified", "SAT": "falsified"}


def run_n2v(source: Path, certification: dualvnn.Certification, arguments: argparse.Namespace) -> list[dict]:
    """Return n2v's verdict and seconds for the image of each row of `certification`."""
    directory, paths = arguments.work / f"n2v-{source.name}", []
    directory.mkdir(parents=True, exist_ok=True)
    for row, image in zip(certification.rows, load_row_images(source, certification.rows), strict=True):
        paths.append(directory / f"{row.model}-{row.image}.npz")
        network_path = directory / f"{row.model}.onnx"
        if not network_path.exists():  # n2v runs batches, which a source network's Reshape to [1, ...] prevents
            prepared = PreparedNetwork(image.network, [image.input_format.to_input_tensor(image.pixels)])
            network_path.write_bytes(b"".join(prepared.standalone_model))
        normalisation = {"mean": image.input_format.mean, "std": image.input_format.std}
        np.savez(paths[-1], network=str(network_path), pixels=image.pixels, label=row.label, **normalisation)
    driver = Path(__file__).with_name("n2v_gaussian.py")
    subprocess.run([arguments.n2v_python, driver, str(arguments.budget), *paths], check=True)
    return [json.loads(path.with_suffix(".json").read_text()) for path in paths]


def compare_with_n2v(name: str, arguments: argparse.Namespace) -> list[str]:
    """Run `certify` and n2v on the benchmark `name`, and return its table row."""
    source = arguments.data / name
    certification = dualvnn.certify(
        source,
        arguments.work / f"certify-gaussian-{name}",
        blur="gaussian:sigma=1",
        padding="reflect",
        noise=0,
        count=arguments.count,
        budget=arguments.budget,
        verifier=arguments.verifier[0],
        settings=create_settings(arguments),
    )
    n2v_results = run_n2v(source, certification, arguments)
    statuses = np.array(
        [[row.status for row in certification.rows], [N2V_STATUSES.get(r["verdict"]) for r in n2v_results]]
    )
    seconds = np.array([[row.seconds for row in certification.rows], [result["seconds"] for result in n2v_results]])
    is_proved, is_falsified = statuses == "certified", statuses == "falsified"
    totals, proof_totals = seconds.sum(axis=1), seconds[:, is_proved.all(axis=0)].sum(axis=1)
    conflict_count = (is_proved.any(axis=0) & is_falsified.any(axis=0)).sum()
    return [
        *(name, str(len(n2v_results))),
        *(f"{proved.sum()} / {falsified.sum()}" for proved, falsified in zip(is_proved, is_falsified, strict=True)),
        *(f"{totals[0]:.1f}", f"{totals[1]:.1f}", f"{totals[1] / totals[0]:.1f}"),
        f"{proof_totals[1] / proof_totals[0]:.1f}" if proof_totals[0] else "",
        str(conflict_count + count_audit_failures(source, certification, "reflect")),
        f"{os.getloadavg()[1]:.1f}",
    ]


def main() -> None:
    """Print one table row for each benchmark. The load is the machine's five-minute average."""
    parser = create_verifier_parser(__doc__)
    parser.set_defaults(memory="6GB")
    parser.add_argument("n2v_python", type=Path)
    parser.add_argument("--count", type=int, default=16, help="images from each benchmark")
    parser.add_argument("--budget", type=int, default=60, help="seconds for each image")
    arguments = parser.parse_args()
    rows = [compare_with_n2v(name, arguments) for name in arguments.only or ("oval21", "sri_resnet_a")]
    print(format_markdown_table(HEADER, rows))
    sys.exit(any(row[-2] != "0" for row in rows))


if __name__ == "__main__":
    main()
