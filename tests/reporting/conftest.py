import base64
import io
import re
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage

import dualvnn
from dualvnn.benchmark.instances import read_instance_file, read_instances
from dualvnn.graphs.network import load_runner
from dualvnn.reference.model import ReferenceModelLoader
from dualvnn.reference.replay import replay_witness
from dualvnn.reporting import lpips
from dualvnn.verification.results import StoredResult, VerifierIdentity
from dualvnn.verification.store import ResultStore, get_default_results_directory
from dualvnn.vnnlib.properties import VnnlibProperty

MEAN, STD = np.array([0.4, 0.5, 0.3]), np.array([0.2, 0.25, 0.3])
VERIFIER_FIELDS = {
    "adapter": "vnncomp",
    "entry": "verifier",
    "vnnlib": "1.0",
    "args": (),
    "config_sha256": None,
    "tuned": True,
}


@pytest.fixture(autouse=True)
def missing_lpips_extra(monkeypatch):
    """Report the `lpips` extra as missing, so that tests do not depend on it or download its weights."""
    monkeypatch.setattr(lpips, "is_installed", lambda: False)


@pytest.fixture
def save_result():
    """Return a function that stores a verifier result for the instance at `index`, and replays its `witness`."""

    def save_verdict(directory, index, verdict, witness=None, *, name="verifier", settings=None, **fields):
        instance, store = read_instances(directory)[index], ResultStore(get_default_results_directory(directory))
        if witness is not None:
            vnnlib_property = VnnlibProperty(read_instance_file(directory / instance.vnnlib).decode(), instance.vnnlib)
            witness = np.pad(np.array(witness, float), (0, vnnlib_property.input_count - len(witness)))
            manifest = instance.manifest
            reference_model = manifest and ReferenceModelLoader(directory, manifest)(manifest.instances[0])
            replay = replay_witness(witness, vnnlib_property, load_runner(directory / instance.onnx), reference_model)
            fields |= {"witness": store.save_witness(witness), "replay": replay}
        verifier = VerifierIdentity(name=name, **VERIFIER_FIELDS | {"device": "cpu"} | (settings or {}))
        files = {key: getattr(instance, key) for key in ("onnx", "vnnlib", "onnx_sha256", "vnnlib_sha256")}
        defaults = {"attempt": 1, "timeout": instance.timeout, "wall_seconds": 1.5, "finished": ""}
        store.save_result(StoredResult(verifier=verifier, verdict=verdict, **files, **defaults | fields))

    return save_verdict


@pytest.fixture
def build_brightness_benchmark(tmp_path, write_linear_network):
    """Return a function that compiles images of class 0 for a network that thresholds their mean pixel value.

    The network predicts class 11 above `threshold`, and takes normalised BGR input in HWC layout. The kernel's two
    variables are its top right entry and its centre.
    """

    def build_benchmark(threshold=110, names=("p0", "p1", "p2"), network="net", **options):
        weights, bias = np.zeros((12, 8 * 9 * 3)), np.r_[0, [-9.0] * 11]
        weights[11], bias[11] = np.tile(STD, 72) * 255 / 216, 255 * MEAN.mean() - threshold
        path, pixel_values = write_linear_network(f"{network}.onnx", [1, 8, 9, 3], weights, bias), []
        for seed, name in enumerate(names):
            pixel_values.append(
                np.random.RandomState(seed).randint((50, 60, 80), (90, 120, 130), (8, 9, 3)).astype("u1")
            )
            (tmp_path / "images/0").mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(pixel_values[-1]).save(tmp_path / f"images/0/{name}.png")
        input_format = {"layout": "hwc", "channels": "bgr", "mean": MEAN, "std": STD}
        box = {"lower": np.zeros((3, 3)), "upper": [[0, 0, 3], [0, 0.5, 0], [0, 0, 0]], "noise": 0}
        dualvnn.compile(path, tmp_path / "bench", images=tmp_path / "images", **input_format, **options or box)

        def compute_perturbed_image(index, corner, centre):
            kernel = np.array([[0, 0, corner], [0, 1 + centre, 0], [0, 0, 0]])
            convolved = scipy.ndimage.convolve(pixel_values[index].astype(float), kernel[..., None], mode="nearest")
            return convolved.clip(0, 255).round().astype("u1")

        image_options = {"images": tmp_path / "images"} | input_format
        return SimpleNamespace(
            directory=tmp_path / "bench",
            network=path,
            image_options=image_options,
            pixel_values=pixel_values,
            compute_perturbed_image=compute_perturbed_image,
        )

    return build_benchmark


@pytest.fixture
def extract_page_images():
    """Return a function that decodes the PNG images in report.html whose alt text is `alt_text`."""

    def extract_images(report, alt_text):
        encoded_images = re.findall(rf'src="data:image/png;base64,([^"]+)" alt="{alt_text}"', report.page.read_text())
        return [np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded_images]

    return extract_images
