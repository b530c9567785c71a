"""Download the files of a built-in benchmark on demand into a local cache."""

import logging
import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Self

import platformdirs
import pooch
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import MaxRetryError, ProtocolError
from urllib3.util import Retry

from dualvnn.errors import InputError, format_exception_line
from dualvnn.frontend.pins import compute_blob_hash, read_pinned_hashes

UPSTREAM_COMMIT = "b5ee87ecce7fd251e43044674332a5195d984c57"
UPSTREAM_URL = f"https://raw.githubusercontent.com/dynaroars/VeriDou/{UPSTREAM_COMMIT}/benchmarks"
_TIMEOUT_SECONDS = (3, 10)  # (connect timeout, read timeout)
# urllib3 retries until the response headers arrive. It cannot retry a response body, so pooch does that.
_REQUEST_RETRY = Retry(
    total=5,
    connect=2,
    read=3,
    other=2,  # TLS and proxy errors
    status_forcelist=(408, 429, *range(500, 600)),
    backoff_factor=0.5,
    retry_after_max=60,
    raise_on_status=False,
)
_BODY_RETRY_COUNT = 3
_CHUNK_BYTES = 2**16
# Download URLs are constants, so an invalid URL or scheme is the proxy's.
_PROXY_ERRORS = (requests.exceptions.ProxyError, requests.exceptions.InvalidURL, requests.exceptions.InvalidSchema)

logger = logging.getLogger(__name__)


class _HashMismatchError(ValueError):
    """A downloaded file does not have its pinned hash.

    It is a ValueError so that pooch retries it: a body without Content-Length can be truncated with no other symptom.
    """


@dataclass(frozen=True)
class BenchmarkDownloader:
    """A downloader for one built-in benchmark. `pinned_hashes` maps each relative path to its git blob hash."""

    name: str
    url: str
    cache_directory: Path
    pinned_hashes: dict[str, str]

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return the downloader for the built-in benchmark `name`, with the user's cache directory."""
        return cls(
            name,
            f"{UPSTREAM_URL}/{name}",
            platformdirs.user_cache_path("dualvnn") / UPSTREAM_COMMIT[:12] / name,
            read_pinned_hashes(name),
        )

    def fetch_file(self, path: Path) -> Path:
        """Return `path`, a file in `cache_directory`, after downloading it if it is missing or has the wrong hash.

        Raise InputError if the download fails or the cache is not writable.
        """
        relative_path = path.relative_to(self.cache_directory).as_posix()
        expected_hash, url = self.pinned_hashes[relative_path], f"{self.url}/{relative_path}"

        def download_and_verify(url: str, temporary_path: str, _: object) -> None:
            # pooch does not support git hashes. It moves the file into the cache only after this returns.
            self._download_file(url, Path(temporary_path))
            actual_hash = compute_blob_hash(Path(temporary_path).read_bytes())
            if actual_hash != expected_hash:
                raise _HashMismatchError(f"{url} has hash {actual_hash}, not the pinned {expected_hash}")

        try:
            if path.exists() and compute_blob_hash(path.read_bytes()) == expected_hash:
                return path
            path.unlink(missing_ok=True)
            if path.suffix != ".vnnlib":
                logger.info(f"Downloading {self.name}/{relative_path} into {self.cache_directory}")
            pooch.get_logger().setLevel(logging.WARNING)
            cache = pooch.Pooch(
                path.parent, "", {path.name: None}, urls={path.name: url}, retry_if_failed=_BODY_RETRY_COUNT
            )
            cache.fetch(path.name, downloader=download_and_verify)
        except _HashMismatchError as error:
            raise self._create_download_error(str(error)) from None
        except requests.RequestException as error:
            attempt_count = _BODY_RETRY_COUNT + 1
            raise self._create_download_error(
                f"the transfer of {url} was truncated in {attempt_count} attempts ({format_exception_line(error)})"
            ) from None
        except OSError as error:
            raise self._create_download_error(f"cannot write to the cache {self.cache_directory}: {error}") from None
        return path

    def _download_file(self, url: str, path: Path) -> None:
        """Write the response body of `url` to `path`.

        A failed request raises InputError, which pooch does not retry. A failed body transfer raises RequestException,
        which it retries.
        """
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=_REQUEST_RETRY))
            try:
                response = session.get(url, timeout=_TIMEOUT_SECONDS, stream=True)
                response.raise_for_status()
            except (OSError, ValueError) as error:  # RequestException, a missing CA bundle, or a malformed proxy URL
                raise self._create_download_error(_describe_request_error(error, url)) from None
            with response, path.open("wb") as file:
                file.writelines(response.iter_content(_CHUNK_BYTES))

    def _create_download_error(self, problem: str) -> InputError:
        return InputError(
            f"{problem}.\nEither connect to the internet and try again, or use a local copy of {self.name}: "
            f"--source DIR (with make, SOURCE=DIR). The built-in 'demo' needs no network."
        )


def _describe_request_error(error: Exception, url: str) -> str:
    cause = error.args[0].reason if error.args and isinstance(error.args[0], MaxRetryError) else None
    detail = re.sub(r"[^\s/]+@", "", format_exception_line(cause or error))  # without the credentials of a proxy URL
    status_code = (
        error.response.status_code if isinstance(error, requests.HTTPError) and error.response is not None else None
    )
    if isinstance(error, _PROXY_ERRORS) or status_code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return f"the proxy failed for {url} ({detail}). Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY"
    if isinstance(error, requests.exceptions.SSLError):
        return (
            f"the TLS connection to {url} failed ({detail}). "
            "If your network uses its own certificate authority, set REQUESTS_CA_BUNDLE to its certificate file"
        )
    if status_code:
        return f"the server refused the download ({detail})"
    if isinstance(cause, ProtocolError):
        return f"the connection to {url} was dropped in every attempt ({detail})"
    return f"cannot reach {url} ({detail})"
