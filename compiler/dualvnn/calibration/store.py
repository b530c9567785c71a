"""The private answers directory: the secret key, the searches, the witnesses and the verifier runs."""

import secrets
from pathlib import Path

import numpy as np

from dualvnn.arrays import FloatArray
from dualvnn.calibration.scalable_instance import ScalableInstance
from dualvnn.calibration.search import BoundarySearch, ProbeConfig, StoredWitness
from dualvnn.errors import InputError
from dualvnn.files.numpy_files import load_array
from dualvnn.files.records import JsonRecord, encode_record, read_record
from dualvnn.hashing import create_seeded_rng
from dualvnn.verification.expected_results import (
    ANSWERS_FILENAME,
    BRACKETS_FILENAME,
    ExpectedResults,
    read_expected_results,
)
from dualvnn.verification.store import MARKER_FILE, ResultStore

_KEY_FILE_NAME = "key.json"


class _SecretKeyRecord(JsonRecord):
    format: int = 1
    secret: str


def validate_answers_directory(directory: Path) -> None:
    """Raise InputError if `directory` is a file, or has content but no calibration key."""
    # A calibration that is killed before it writes its key leaves only the marker of the result store.
    has_content = any(path.name != MARKER_FILE for path in directory.glob("[!.]*"))
    if not (directory / _KEY_FILE_NAME).is_file() and (directory.is_file() or has_content):
        raise InputError(
            f"{directory} already exists, and dualvnn did not write it. Set --answers to another directory."
        )


class CalibrationStore:
    """The persistent state of a calibration. Every update is written immediately, so that a rerun can resume."""

    def __init__(self, result_store: ResultStore) -> None:
        self.directory, self._result_store = result_store.directory, result_store
        if not (self.directory / _KEY_FILE_NAME).exists():
            result_store.write_file(_KEY_FILE_NAME, encode_record(_SecretKeyRecord(secret=secrets.token_hex(32))))
        self._secret = read_record(
            _SecretKeyRecord, self.directory / _KEY_FILE_NAME, "Restore it, or set --answers to a new directory."
        ).secret
        # Searches for the images of earlier runs are loaded too, so that an unsound verifier remains excluded.
        self.searches = {
            path.stem: read_record(BoundarySearch, path, "Delete it, and that image is calibrated again.")
            for path in sorted(self.directory.glob("searches/*.json"))
        }

    def sample_uniform(self, *labels: object) -> float:
        """Return a number in [0, 1) that is determined by `labels` and the secret key.

        The compile seed is not used, because it is public in the manifest.
        """
        return float(create_seeded_rng(self._secret, *labels).random_sample())

    def get_search(self, instance: ScalableInstance) -> BoundarySearch:
        """Return the stored search of `instance`, or an empty search."""
        return self.searches.get(instance.id, BoundarySearch())

    def find_unsound_configs(self) -> set[ProbeConfig]:
        """Return the config of every stored probe with a wrong verdict, including probes of earlier runs."""
        return {probe.asker for search in self.searches.values() for probe in search.list_unsound_probes()}

    def update_search(self, instance: ScalableInstance, **changes: object) -> None:
        """Set the fields `changes` in the search of `instance`, and save it."""
        self.save_search(instance.id, self.get_search(instance).model_copy(update=changes))

    def save_search(self, instance_id: str, search: BoundarySearch) -> None:
        """Write `search` to `searches/<instance_id>.json`."""
        self.searches[instance_id] = search
        self._result_store.write_file(f"searches/{instance_id}.json", encode_record(search))

    def update_witness(self, instance: ScalableInstance, point: FloatArray, scale: float, finder: str) -> None:
        """Minimise `point`, found at `scale` by `finder`, and save it if it lowers the falsified scale."""
        minimised = instance.minimise_witness(point, scale)
        if minimised and minimised[0] < self.get_search(instance).falsified_scale:
            witness_scale, witness_point = minimised
            file = self._result_store.save_witness(witness_point)
            self.update_search(instance, witness=StoredWitness(scale=witness_scale, file=file, finder=finder))

    def load_witness(self, witness: StoredWitness) -> FloatArray:
        """Return the input vector of `witness` as float64, shape [n]."""
        return np.array(load_array(self.directory / witness.file, "witness"), float)

    def load_expected_results(self) -> ExpectedResults:
        """Return the contents of answers.json, or empty results if it does not exist."""
        return read_expected_results(self.directory / ANSWERS_FILENAME)

    def save_expected_results(self, expected_results: ExpectedResults) -> None:
        """Write `expected_results` to answers.json, and their brackets to brackets.csv."""
        self._result_store.write_file(ANSWERS_FILENAME, encode_record(expected_results))
        self._result_store.write_file(BRACKETS_FILENAME, expected_results.format_brackets_csv().encode())
