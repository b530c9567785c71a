"""The result of `compile`, and its text summary."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from dualvnn.benchmark.manifest import INSTANCES_CSV_FILENAME, MANIFEST_FILENAME, InstanceRecord, Manifest
from dualvnn.formatting import escape_undecodable, format_byte_size, format_count
from dualvnn.graphs.canonicalisation import describe_pass
from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.descriptions import format_perturbation

COMPETITION_TIME_LIMIT_SECONDS = 6 * 3600
TILE_NOTE = "A tile's box is wider than its blurs: unsat covers them all, but a sat may be no real blur."
_MAX_LISTED_SETS = 24


@dataclass(frozen=True)
class Benchmark:
    """A compiled benchmark: its directory and manifest."""

    directory: Path
    manifest: Manifest
    conversion_counts: dict[str, int]  # description of a conversion -> number of images that it applied to

    @property
    def instances(self) -> list[InstanceRecord]:
        return self.manifest.instances

    def summary(self) -> str:
        """Return the text that `compile` prints: counts, size, perturbation sets, encodings and warnings."""
        manifest = self.manifest
        total_bytes = sum(
            (self.directory / path).stat().st_size
            for path in (*manifest.get_file_hashes(), MANIFEST_FILENAME, INSTANCES_CSV_FILENAME)
        )
        encoding_counts = Counter(instance.encoding for instance in self.instances)
        lines = [
            f"Wrote {format_count(len(self.instances), 'instance')} to {self.directory} "
            f"({format_byte_size(total_bytes)}): "
            f"{format_count(len(manifest.images), 'image')} on {format_count(len(manifest.networks), 'network')}.",
            *(f"  {description}" for description in format_perturbation_sets(manifest)),
            *self._format_placement(),
            *([TILE_NOTE] if any(instance.tile for instance in self.instances) else []),
            *describe_removed_activations(manifest),
            *describe_passes(manifest),
            f"Encodings: {', '.join(f'{count:,} {name}' for name, count in encoding_counts.items())}.",
            *(f"{format_count(count, 'image')}: {conversion}." for conversion, count in self.conversion_counts.items()),
            *(f"Skipped {format_count(count, 'image')}: {reason}." for reason, count in manifest.skipped.items()),
        ]
        if misclassified_count := sum(instance.centre_misclassified for instance in self.instances):
            lines.append(
                f"In {format_count(misclassified_count, 'instance')} the centre of the box is already misclassified."
            )
        lines += format_time_limit_warning(sum(instance.timeout for instance in self.instances))
        return escape_undecodable("\n".join(lines))

    def _format_placement(self) -> list[str]:
        """Return a line that says where the instances lie relative to their falsification scales, if any has one."""
        fractions = [i.scale / i.falsification_scale for i in self.instances if i.falsification_scale]
        if not fractions:
            return []
        return [
            f"Each box is {min(fractions):.3g} to {max(fractions):.3g} times the smallest with a known counterexample: "
            f"{sum(fraction >= 1 for fraction in fractions):,} of {len(fractions):,} contain it. "
            "Each spec's name gives its strength and noise."
        ]


def format_perturbation_sets(manifest: Manifest) -> list[str]:
    """Return one line per perturbation in `manifest`, with its instance count, truncated to _MAX_LISTED_SETS."""
    groups: dict[Perturbation, list[InstanceRecord]] = defaultdict(list)
    for instance in manifest.instances:
        groups[instance.perturbation].append(instance)
    raw = any(network.format.raw for network in manifest.networks.values())
    lines = []
    for perturbation, instances in groups.items():
        lower_sums, upper_sums = zip(*(manifest.kernel_boxes[i.kernel_box].sums for i in instances), strict=True)
        scales = [instance.scale for instance in instances]
        tile_counts = {instance.tile.count for instance in instances if instance.tile}
        tile_text = "all" if tile_counts == {1} else f"each of {' or '.join(map(str, sorted(tile_counts)))} tiles"
        sum_range = min(lower_sums), max(upper_sums)
        description = format_perturbation(perturbation, sum_range, raw=raw, scales=scales, tile_text=tile_text)
        lines.append(f"{len(instances):,} x {description}.")
    omitted_count = len(lines) - _MAX_LISTED_SETS
    if omitted_count <= 0:
        return lines
    return [*lines[:_MAX_LISTED_SETS], f"and {format_count(omitted_count, 'more set')}, listed in the manifest."]


def describe_removed_activations(manifest: Manifest) -> list[str]:
    """Return one line for each distinct sequence of final operators removed from the networks of `manifest`."""
    network_names: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for network in manifest.networks.values():
        network_names[network.removed_activations].append(network.name)
    return [
        f"Removed the final {' then '.join(operators)} from {_format_networks(names)}: the class order is unchanged, "
        "and properties and margins are on logits."
        for operators, names in network_names.items()
        if operators
    ]


def describe_passes(manifest: Manifest) -> list[str]:
    """Return one line for each distinct sequence of passes applied to the networks of `manifest`."""
    network_names: dict[str, list[str]] = defaultdict(list)
    for network in manifest.networks.values():
        selection = f" (output '{network.output}')" if network.output else ""
        if network.passes:
            network_names[f"{selection}: {'; '.join(map(describe_pass, network.passes))}"].append(network.name)
    return [f"Changed the graph of {_format_networks(names)}{text}." for text, names in network_names.items()]


def _format_networks(names: list[str]) -> str:
    return names[0] if len(names) == 1 else format_count(len(names), "network")


def format_time_limit_warning(total_seconds: float) -> list[str]:
    """Return a warning line if `total_seconds` exceeds VNN-COMP's limit for a benchmark, or else no line.

    It is not an error, because a parameter sweep is expected to exceed the limit for a submission.
    """
    if total_seconds <= COMPETITION_TIME_LIMIT_SECONDS:
        return []
    return [f"The timeouts add up to {total_seconds / 3600:,.1f} hours. A VNN-COMP submission allows 6."]
