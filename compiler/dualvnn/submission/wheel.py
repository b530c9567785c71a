"""Build a wheel of the running dualvnn from its imported files, without a checkout or build tools."""

import base64
import hashlib
import io
import re
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from importlib.resources.abc import Traversable

_WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: dualvnn\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)


def build_wheel() -> tuple[str, bytes]:
    """Return the wheel's file name and content. The content is reproducible: it depends only on the package's files."""
    distribution = metadata.distribution("dualvnn")
    stem = f"dualvnn-{distribution.version}"
    files = {
        path: file.read_bytes()
        for package in ("dualvnn", "dualvnn.templates")  # in a checkout, these are separate directories
        for path, file in _iterate_package_files(resources.files(package), package.replace(".", "/"))
    }
    metadata_files = {
        name: distribution.read_text(name) for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")
    }
    metadata_files |= {
        "METADATA": metadata_files["METADATA"] or distribution.read_text("PKG-INFO"),
        "WHEEL": _WHEEL_METADATA,
    }
    files = dict(sorted(files.items())) | {
        f"{stem}.dist-info/{name}": text.encode() for name, text in metadata_files.items() if text
    }
    record_path = f"{stem}.dist-info/RECORD"
    record_rows = [f"{path},sha256={_compute_record_hash(content)},{len(content)}\n" for path, content in files.items()]
    files[record_path] = "".join([*record_rows, f"{record_path},,\n"]).encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path, _ZIP_EPOCH)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def list_pinned_requirements() -> list[str]:
    """Return `name==version` for each required dependency of dualvnn, at the installed version.

    The versions are pinned because another onnxsim or onnxruntime version may produce different output bytes.
    """
    names = [re.split(r"[^\w.-]", line)[0] for line in metadata.requires("dualvnn") or [] if ";" not in line]
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]


def _iterate_package_files(directory: Traversable, prefix: str) -> Iterator[tuple[str, Traversable]]:
    """Yield (archive path, file) for each file under `directory`, except hidden files and __pycache__."""
    for entry in directory.iterdir():
        if entry.is_dir() and entry.name != "__pycache__" and not entry.name.startswith("."):
            yield from _iterate_package_files(entry, f"{prefix}/{entry.name}")
        elif entry.is_file() and not entry.name.startswith("."):
            yield f"{prefix}/{entry.name}", entry


def _compute_record_hash(content: bytes) -> str:
    """Return the SHA-256 of `content` in unpadded URL-safe base64, as a wheel's RECORD file requires."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
