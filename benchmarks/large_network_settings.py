"""Compare the abcrown adapter's settings for large networks with those that it uses for small ones.

    python benchmarks/large_network_settings.py DATA --verifier abcrown --only cifar100

Each seeded image gives one universal and one dual instance of motion:0-45. A process that passes its timeout by 15 s is
killed, and counts as a timeout.
"""

from dataclasses import replace

import dualvnn
from dualvnn.verifiers import Limits, Task, locate, solve
from dualvnn.verifiers.supervisor import SERVER_POOL
from dualvnn.vnnlib.properties import VnnlibProperty
from processes import format_markdown_table
from sampling import create_verifier_parser

HEADER = ["Network", "Type", "Settings for large networks", "Settings for small networks"]
LIMITS = Limits(memory=9 * 10**9, timeout_factor=1, startup_seconds=15)


def main() -> None:
    parser = create_verifier_parser(__doc__)
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--count", type=int, default=2, help="number of images per benchmark")
    parser.add_argument("--strength", default="0.02")
    parser.add_argument("--noise", action="append", help="by default 0 and 0.2/255")
    parser.add_argument("--timeout", type=float, default=100)
    arguments = parser.parse_args()
    verifier, rows = locate(arguments.verifier[0]), []
    for name in arguments.only or ["cifar100", "tinyimagenet"]:
        options = dualvnn.Options(source=arguments.data / name, count=arguments.count, seed=arguments.seed)
        directory, noise = arguments.work / "settings" / name, arguments.noise or [0, "0.2/255"]
        benchmark = dualvnn.compile(name, directory, options, strength=arguments.strength, noise=noise)
        for instance in benchmark.instances:
            onnx_path, spec_path = directory / instance.onnx.path, directory / instance.vnnlib.path
            spec = VnnlibProperty(spec_path.read_text(), instance.name)
            free_count = int((spec.box[0] < spec.box[1]).sum())
            task = Task(onnx_path, spec_path, arguments.timeout, spec.input_count, free_count, device=arguments.device)
            network = benchmark.manifest.networks[benchmark.manifest.images[instance.image].network]
            rows.append([network.name, instance.perturbation.type])
            for output_count in (spec.output_count, None):  # without the count, the adapter assumes a small network
                work_directory = directory.with_name(f"{name}-work")
                result = solve(verifier, replace(task, outputs=output_count), work_directory, LIMITS, fork_server=True)
                is_timeout = result.wall_seconds > arguments.timeout
                rows[-1].append("timeout" if is_timeout else f"{result.verdict}, {result.wall_seconds:.0f} s")
    print(format_markdown_table(HEADER, rows))


if __name__ == "__main__":
    with SERVER_POOL:
        main()
