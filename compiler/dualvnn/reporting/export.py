"""Export counterexamples for training, as 8-bit PNG files in the per-class directories that `--images` reads."""

import io
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from dualvnn.benchmark import naming
from dualvnn.errors import InputError
from dualvnn.files.writing import write_atomically
from dualvnn.formatting import format_count, track_progress
from dualvnn.hashing import compute_digest
from dualvnn.reporting.instance_images import RendererFactory
from dualvnn.reporting.result_validation import ReportEntry


@dataclass(frozen=True)
class ExportSummary:
    """The files of one export, and the counts of omitted, clipped and unlabelled counterexamples."""

    directory: Path
    files: list[Path]
    skip_counts: dict[str, int]  # the number of omitted counterexamples for each reason
    clipped_count: int  # exported images that may lie outside their perturbation set
    unlabelled_count: int  # exported images whose data set has no true label
    other_file_count: int  # PNG files in `directory` that are not part of this export
    tile_count: int = 0  # exported images from the instances of `--blur`

    def format_lines(self) -> list[str]:
        """Return the lines that describe this export in the `report` command's output."""
        caveat_counts = {
            "were clipped, and may lie outside the perturbation set": self.clipped_count,
            "had no true label, and use the predicted class of the clean image": self.unlabelled_count,
            "are from a tile's box, and may be no real blur": self.tile_count,
        }
        lines = [f"Exported {format_count(len(self.files), 'misclassified image')} to {self.directory}"]
        lines += [f"  {count:,} of them {caveat}." for caveat, count in caveat_counts.items() if count]
        for reason, count in self.skip_counts.items():
            lines.append(f"  Omitted {format_count(count, 'counterexample')}: {reason}.")
        if self.other_file_count:
            lines.append(f"  The directory also contains {format_count(self.other_file_count, 'other PNG file')}.")
        return lines


def export_counterexamples(
    entries: list[ReportEntry],
    renderer_factory: RendererFactory,
    directory: Path,
    max_lpips: float | None,
    *,
    progress: bool,
) -> ExportSummary:
    """Write each counterexample that is misclassified in 8 bits to `directory/<label>/<image>_<digest>.png`.

    If `max_lpips` is set, omit counterexamples with a larger or unknown LPIPS. No file is replaced or deleted. Each
    file name ends in a digest of the pixel values, so repeating an export creates no duplicates.
    """
    counterexamples = [entry for entry in entries if entry.row.outcome == "sat"]
    exported_entries: dict[Path, ReportEntry] = {}
    skip_counts: Counter[str] = Counter()
    try:
        for entry in track_progress(counterexamples, "Exporting", len(counterexamples), enabled=progress):
            if entry.row.survives_rounding is False:
                skip_counts["classified correctly as an 8-bit image"] += 1
            elif not (entry.row.survives_rounding and (counterexample := renderer_factory.load_counterexample(entry))):
                skip_counts["no image can be rendered"] += 1
            elif not entry.row.passes_lpips_filter(max_lpips):
                skip_counts[f"LPIPS above {max_lpips:g}"] += 1
            else:
                renderer, witness = counterexample
                image = renderer.render_image(renderer.reference_model.compute_source_input(witness))
                # A labelled image is compiled only if it is classified correctly, so `label` is its true label.
                # Zero padding preserves the class order in torchvision's ImageFolder, which sorts names as text.
                label = str(entry.row.label).zfill(len(str(renderer.reference_model.network.class_count - 1)))
                name = naming.build_name(naming.to_slug(entry.row.image or ""), digest=compute_digest(image.tobytes()))
                if (path := directory / label / f"{name}.png") in exported_entries:
                    skip_counts["duplicate of another exported image"] += 1
                    continue
                exported_entries[path] = entry
                if not path.exists():
                    image.save(buffer := io.BytesIO(), "PNG")
                    write_atomically(path, buffer.getvalue())
        other_file_count = len(set(directory.glob("*/*.png")) - exported_entries.keys())
    except OSError as error:
        raise InputError(f"cannot write in {directory}: {error.strerror}. Give --export another directory.") from None
    return ExportSummary(
        directory,
        list(exported_entries),
        dict(skip_counts),
        clipped_count=sum(not entry.row.real_picture for entry in exported_entries.values()),
        unlabelled_count=sum(entry.row.true_label is None for entry in exported_entries.values()),
        other_file_count=other_file_count,
        tile_count=sum(bool(entry.row.tile) for entry in exported_entries.values()),
    )
