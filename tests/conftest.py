"""Fixtures and pytest configuration for the whole test suite."""

import logging
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("independent_reference")
pytest_plugins = ["run_fixtures"]
# A background shell job ignores SIGINT, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of real benchmarks. They state no licence, so they are stored outside the repository."""
    directory = os.environ.get("DUALVNN_TEST_DATA")
    if not directory:
        pytest.skip("DUALVNN_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture
def small_benchmark(tmp_path):
    """Return a dense `network`, 3 `images`, and `compile_benchmark`, which writes to `output_directory` by default."""
    import dualvnn
    from networks import build_dense_network, save_images

    network = build_dense_network().save_model(tmp_path / "net.onnx")
    images = save_images(tmp_path / "source_images", 3)

    def compile_benchmark(out=tmp_path / "out", **options):
        return dualvnn.compile(network, out, **{"images": images, "normalise": "none"} | options)

    arguments = [network, "--images", images, "--normalise", "none", "--out", tmp_path / "out"]
    return SimpleNamespace(
        network=network,
        images=images,
        output_directory=tmp_path / "out",
        compile_benchmark=compile_benchmark,
        arguments=arguments,
    )


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs `dualvnn` in this process and returns (exit status, stdout, stderr)."""
    from dualvnn.cli.main import main

    logger = logging.getLogger("dualvnn")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["dualvnn", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    yield run_main
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)
    signal.signal(signal.SIGTERM, sigterm_handler)
