"""Tests of downloading a built-in benchmark, against a loopback HTTP server."""

import hashlib
import os
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import dualvnn
from dualvnn.frontend import downloads
from dualvnn.frontend.pins import PINNED_BENCHMARKS, compute_blob_hash, read_pinned_hashes
from independent_reference import read_directory_contents
from networks import save_source_benchmark


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve a small benchmark as mnist_fc, and yield the mutable server state.

    Requests for the network fail with each of `transient_failures` in turn, and then always with `failure`, if it is
    set.
    """
    files = read_directory_contents(save_source_benchmark(tmp_path / "upstream", 6))
    state = SimpleNamespace(files=files, requested_paths=[], failure=None, cache=tmp_path / "cache")
    state.transient_failures, state.delays = [], []
    for variable in [name for name in os.environ if name.lower().endswith(("_proxy", "_ca_bundle"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(time, "sleep", state.delays.append)

    class BenchmarkRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/mnist_fc/")
            state.requested_paths.append(name)
            body, failure = files[name], None
            if name.endswith(".onnx"):
                failure = state.transient_failures.pop(0) if state.transient_failures else state.failure
            if failure == "dropped":
                return
            self.send_response(failure if isinstance(failure, int) else 404 if failure == "absent" else 200)
            if failure == 429:
                self.send_header("Retry-After", "7")
            if failure != "truncated without length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            bodies = {"truncated": body[:100], "truncated without length": body[:100], "changed": body[::-1]}
            self.wfile.write(bodies.get(failure, body))

        def do_CONNECT(self):
            self.send_error(407)

        def log_message(self, *_):
            pass

    hashes = {name: hashlib.sha1(b"blob %d\0%s" % (len(body), body)).hexdigest() for name, body in files.items()}
    with HTTPServer(("127.0.0.1", 0), BenchmarkRequestHandler) as http_server:
        state.http = http_server
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "UPSTREAM_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setattr(downloads, "read_pinned_hashes", lambda _: hashes)
        monkeypatch.setattr(downloads.platformdirs, "user_cache_path", lambda _: state.cache)
        thread = threading.Thread(target=http_server.serve_forever, args=[0.01])
        thread.start()
        yield state
        http_server.shutdown()
        thread.join()


def compile_mnist_fc(output_directory, **options):
    return dualvnn.compile("mnist_fc", output_directory, count=2, kernel="box", **options)


def read_cached_files(server):
    return {name.partition("mnist_fc/")[2]: content for name, content in read_directory_contents(server.cache).items()}


def test_compile_downloads_only_required_files_once(server, tmp_path):
    images = compile_mnist_fc(tmp_path / "out").manifest.images.values()
    # The first spec is read to infer the normalisation.
    expected_paths = {
        "instances.csv",
        "onnx/net.onnx",
        "vnnlib/p0.vnnlib",
        *(f"vnnlib/{i.name}.vnnlib" for i in images),
    }
    assert sorted(server.requested_paths) == sorted(expected_paths)
    assert read_cached_files(server) == {name: server.files[name] for name in expected_paths}
    assert read_directory_contents(compile_mnist_fc(tmp_path / "again").directory) == read_directory_contents(
        tmp_path / "out"
    )
    assert len(server.requested_paths) == len(expected_paths)


def test_corrupt_cached_file_is_downloaded_again(server, tmp_path):
    expected_contents = read_directory_contents(compile_mnist_fc(tmp_path / "out").directory)
    next(server.cache.rglob("net.onnx")).write_bytes(b"corrupt")
    server.requested_paths.clear()
    assert read_directory_contents(
        compile_mnist_fc(tmp_path / "out").directory
    ) == expected_contents and server.requested_paths == ["onnx/net.onnx"]


@pytest.mark.parametrize(
    ("failure", "expected_message"), [("truncated", "was truncated"), ("changed", "not the pinned"), ("absent", "404")]
)
def test_failed_download_is_not_cached(server, tmp_path, failure, expected_message):
    server.failure = failure
    with pytest.raises(dualvnn.InputError, match=expected_message):
        compile_mnist_fc(tmp_path / "out")
    assert list(read_cached_files(server)) == ["instances.csv"] and not (tmp_path / "out").exists()
    server.failure = None
    assert len(compile_mnist_fc(tmp_path / "out").instances) == 2


@pytest.mark.parametrize("failure", [429, 500, 502, 503, 504, "dropped", "truncated", "truncated without length"])
def test_download_retries_transient_failure(server, tmp_path, failure):
    server.transient_failures = [failure, failure]
    assert len(compile_mnist_fc(tmp_path / "out").instances) == 2
    assert server.requested_paths.count("onnx/net.onnx") == 3
    assert read_cached_files(server)["onnx/net.onnx"] == server.files["onnx/net.onnx"]
    assert server.delays == [7, 7] if failure == 429 else server.delays


@pytest.mark.parametrize(
    ("failure", "expected_message", "expected_request_count"),
    [
        (429, "429", 6),
        (503, "503", 6),
        ("dropped", "was dropped", 4),
        ("truncated", "was truncated", 4),
        (404, "404", 1),
    ],
)
def test_download_retry_count_is_limited(server, tmp_path, failure, expected_message, expected_request_count):
    server.failure = failure
    with pytest.raises(dualvnn.InputError, match=expected_message):
        compile_mnist_fc(tmp_path / "out")
    assert server.requested_paths.count("onnx/net.onnx") == expected_request_count


def test_download_error_reports_tls_failure(server, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    flags = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *flags.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def accept_tls_connection():
        connection, address = server.http.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(server.http, "get_request", accept_tls_connection)
    monkeypatch.setattr(downloads, "UPSTREAM_URL", f"https://127.0.0.1:{server.http.server_port}")
    with pytest.raises(dualvnn.InputError, match=r"TLS connection.*CERTIFICATE_VERIFY_FAILED.*REQUESTS_CA_BUNDLE"):
        compile_mnist_fc(tmp_path / "out")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(dualvnn.InputError, match=r"cannot reach.*TLS CA certificate bundle.*absent\.pem"):
        compile_mnist_fc(tmp_path / "out")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert len(compile_mnist_fc(tmp_path / "out").instances) == 2


@pytest.mark.parametrize(
    ("proxy_port", "expected_detail"), [("listening", "407"), ("closed", "Connection refused"), ("invalid", "parse")]
)
def test_download_error_reports_proxy_failure_without_password(
    server, tmp_path, monkeypatch, proxy_port, expected_detail
):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        ports = {"listening": server.http.server_port, "closed": closed_socket.getsockname()[1], "invalid": "x"}
        monkeypatch.delenv("no_proxy")
        monkeypatch.setenv("https_proxy", f"http://user:hunter2@127.0.0.1:{ports[proxy_port]}")
        monkeypatch.setattr(downloads, "UPSTREAM_URL", f"https://127.0.0.1:{server.http.server_port}")
        with pytest.raises(
            dualvnn.InputError, match=f"the proxy failed.*{expected_detail}.*HTTPS_PROXY"
        ) as exception_info:
            compile_mnist_fc(tmp_path / "out")
    assert "hunter2" not in str(exception_info.value)


def test_unreachable_server_error_suggests_reconnecting_or_local_copy(server, tmp_path, monkeypatch, run_cli):
    with socket.socket() as closed_socket:  # bound, so that nothing else can listen there
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(downloads, "UPSTREAM_URL", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        status, stdout, stderr = run_cli("compile", "mnist_fc", "--out", tmp_path / "out")
    assert (status, stdout) == (2, "")
    assert all(
        fragment in stderr for fragment in ("cannot reach", "connect to the internet", "--source DIR", "SOURCE=")
    )


def test_local_source_replaces_download(server, tmp_path):
    (tmp_path / "r.toml").write_text('source = "mnist_fc"\n')
    direct, by_recipe = (
        dualvnn.compile(source, tmp_path / "out", dualvnn.Options(source=tmp_path / "upstream"), count=2).instances
        for source in ("mnist_fc", tmp_path / "r.toml")
    )
    assert server.requested_paths == [] and direct == by_recipe
    assert {instance.perturbation.type for instance in direct} == {"noise", "restricted", "universal", "dual"}


def test_pinned_hashes_are_git_blob_hashes():
    assert compute_blob_hash(b"hello\n") == "ce013625030ba8dba906f756967f9e9ca394464a"
    for name in PINNED_BENCHMARKS:
        assert {path.rpartition(".")[2] for path in read_pinned_hashes(name)} == {"csv", "onnx", "vnnlib"}
