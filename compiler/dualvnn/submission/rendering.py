"""The text files of a submission: its generator script, README and configuration."""

import json
import re
import sys
from collections import Counter
from itertools import pairwise

from dualvnn.benchmark.manifest import Manifest
from dualvnn.benchmark.summary import format_perturbation_sets
from dualvnn.formatting import escape_undecodable
from dualvnn.submission.difficulty import PoolDifficulty
from dualvnn.submission.wheel import list_pinned_requirements
from dualvnn.templating import load_template

README_FILENAME = "README.md"
SCRIPT_FILENAME = "generate_properties.py"

_TEMPLATES = {
    SCRIPT_FILENAME: "submission_script.j2",
    "requirements.txt": "submission_requirements.j2",
    README_FILENAME: "submission_readme.j2",
}
_GENERATED_PATTERNS = (
    "/onnx/",
    "/vnnlib/",
    "/source/",
    "/instances.csv",
    "/manifest.json",
    "/2.0/",
    "/vnnlib2/",
    "/.venv/",
)
# The default output directory of `run` and `report`, and the directories of expected results.
_PRIVATE_PATTERNS = ("/generated/", "*.answers/")
_TEMPORARY_PATTERNS = ("*.dualvnn-*",)  # left by a killed script and removed by its next run
_RATIO_BIN_EDGES = (0, 0.25, 0.5, 0.75, 1)


def render_text_files(
    name: str, manifest: Manifest, count: int, wheel_name: str, difficulty: PoolDifficulty
) -> dict[str, bytes]:
    """Return the submission's script, README and configuration files, keyed by relative path.

    `name` is the README's title, and `count` is the number of instances that a seed selects.
    """
    python_version = ".".join(map(str, sys.version_info[:2]))  # the pinned requirements have builds for this version
    instance_counts = Counter(manifest.images[instance.image].network for instance in manifest.instances)
    context = {
        "name": escape_undecodable(name),
        "count": count,
        "pool": len(manifest.instances),
        "timeout": max(instance.timeout for instance in manifest.instances),
        "networks": [(manifest.networks[key], instance_count) for key, instance_count in instance_counts.items()],
        "sets": format_perturbation_sets(manifest),
        "has_public_scales": any(instance.falsification_scale for instance in manifest.instances),
        "difficulty": difficulty,
        "ratio_bins": _count_scale_ratios(difficulty.scale_ratios),
        "recipe": [f"{key}: {json.dumps(value)}" for key, value in manifest.recipe.items()],
        "python": python_version,
        "requirements": list_pinned_requirements(),
        "wheel": wheel_name,
    }
    texts = {
        path: load_template(template_name, text=_escape_markdown).render(context)
        for path, template_name in _TEMPLATES.items()
    }
    texts[".python-version"] = f"{python_version}\n"  # read by `uv venv`, which the VNN-COMP organisers use
    texts[".gitignore"] = "".join(
        f"{pattern}\n" for pattern in _GENERATED_PATTERNS + _PRIVATE_PATTERNS + _TEMPORARY_PATTERNS
    )
    texts[".gitattributes"] = "* -text\n"  # line-ending conversion would change the files' hashes
    return {path: text.encode(errors="replace") for path, text in texts.items()}


def _count_scale_ratios(ratios: tuple[float, ...]) -> dict[str, int]:
    """Return the histogram of `ratios`, keyed by the label of each bin. A bin includes its lower edge."""
    counts = {
        f"{low:g} to {high:g}": sum(low <= ratio < high for ratio in ratios) for low, high in pairwise(_RATIO_BIN_EDGES)
    }
    sat_ratios = [ratio for ratio in ratios if ratio >= 1]
    return counts | ({f"1 to {max(sat_ratios):.4g}": len(sat_ratios)} if sat_ratios else {})


def _escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown metacharacters escaped."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$])", r"\\\1", " ".join(text.split()))
