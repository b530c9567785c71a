"""Tests of each named kernel against its definition, and of kernel boxes."""

import numpy as np
import pytest

import independent_reference
from dualvnn import Grid, InputError
from dualvnn.perturbations.configs import expand_grids
from independent_reference import make_identity_kernel


def build_config(**options):
    (config,) = expand_grids([Grid(**options)])
    return config


def build_kernel(name, size, image_seed=""):
    (matrix,) = build_config(kernel=name, kernel_size=size, radius=0.1).build_kernels(image_seed)
    return matrix


def compute_entry_bounds(**options):
    """Return the lower and upper bounds of K - Id for the grid `options`, as two matrices."""
    kernel_box = build_config(**options).default_kernel_box
    return np.tensordot(kernel_box.lower, kernel_box.basis, 1), np.tensordot(kernel_box.upper, kernel_box.basis, 1)


def parse_mask(text):
    """Return the matrix that `text` encodes, with one digit for each entry and " / " between rows."""
    return np.array([[int(digit) for digit in row] for row in text.split(" / ")])


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("motion:0", "00000 / 00000 / 11111 / 00000 / 00000"),
        ("motion:20", "00000 / 10000 / 01110 / 00001 / 00000"),
        ("motion:45", "10000 / 01000 / 00100 / 00010 / 00001"),
        ("motion:60", "01000 / 01000 / 00100 / 00010 / 00010"),
        ("motion:90", "00100 / 00100 / 00100 / 00100 / 00100"),
        ("motion:135", "00001 / 00010 / 00100 / 01000 / 10000"),
        ("motion:200", "00000 / 10000 / 01110 / 00001 / 00000"),
        ("motion:-20", "00000 / 00001 / 01110 / 10000 / 00000"),
        ("motion:26.565051177077986", "00000 / 11000 / 00100 / 00011 / 00000"),  # atan(1/2): 0.5 rounds away from 0
        ("box", "111 / 111 / 111"),
        ("defocus", "010 / 111 / 010"),
        ("defocus", "0001000 / 0111110 / 0111110 / 1111111 / 0111110 / 0111110 / 0001000"),
        ("identity", "000 / 010 / 000"),
    ],
)
def test_uniform_kernel_matches_expected_mask(name, pattern):
    mask = parse_mask(pattern)
    np.testing.assert_allclose(build_kernel(name, len(mask)), mask / mask.sum())


@pytest.mark.parametrize("size", [3, 5, 9, 15])
def test_motion_kernel_matches_reference_at_any_angle(size):
    for angle in range(0, 360, 7):
        np.testing.assert_array_equal(
            build_kernel(f"motion:{angle}", size), independent_reference.make_line_kernel(angle, size)
        )


@pytest.mark.parametrize(
    ("name", "size", "sigma"), [("gaussian", 5, 1), ("gaussian", 7, 1.5), ("gaussian:0.7", 5, 0.7)]
)
def test_gaussian_kernel_matches_separable_definition(name, size, sigma):
    profile = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    np.testing.assert_allclose(build_kernel(name, size), np.outer(profile, profile) / profile.sum() ** 2)


@pytest.mark.parametrize("pattern", ["010 / 101 / 010", "00100 / 01110 / 11011 / 01110 / 00100"])
def test_sharpen_kernel_is_twice_identity_minus_neighbour_mean(pattern):
    diamond = parse_mask(pattern)
    np.testing.assert_allclose(
        build_kernel("sharpen", len(diamond)), 2 * make_identity_kernel(diamond.shape) - diamond / diamond.sum()
    )


@pytest.mark.parametrize("fraction", [0.2, 1])
def test_random_kernel_is_kaiming_normal_and_seeded(fraction):
    values = np.array(
        [
            build_kernel(f"random:{fraction}", 9, str(image_seed)) - make_identity_kernel((9, 9))
            for image_seed in range(100)
        ]
    )
    assert (values != 0).mean() == pytest.approx(fraction, abs=0.02)
    assert values[values != 0].std() == pytest.approx(1 / 3, rel=0.05)
    assert abs(values.mean()) < 0.01 and (values[0] != values[1]).any()
    np.testing.assert_array_equal(build_kernel(f"random:{fraction}", 9, "0") - make_identity_kernel((9, 9)), values[0])


def test_paper_box_matches_equation_6():
    lower, upper = compute_entry_bounds(kernel="motion:0-45", kernel_size=5, box="paper")
    assert not lower.any()
    np.testing.assert_array_equal(upper, parse_mask("10000 / 11000 / 11111 / 00011 / 00001") / 5)


def test_variables_are_free_entries_in_row_major_order():
    kernel_box = build_config(kernel="motion:0-45", strength=0.5).default_kernel_box
    assert [unit.argmax() for unit in kernel_box.basis] == [0, 5, 6, 10, 11, 12, 13, 14, 18, 19, 24]
    np.testing.assert_allclose(kernel_box.lower, [0] * 5 + [0.5 * (1 / 5 - 1)] + [0] * 5)
    np.testing.assert_allclose(kernel_box.upper, [0.1] * 5 + [0] + [0.1] * 5)


@pytest.mark.parametrize("size", [3, 5, 9, 15])
@pytest.mark.parametrize(("start", "stop"), [(0, 45), (14, 15), (30, 60), (80, 140), (170, 190), (-30, 5), (100, 300)])
def test_cover_box_is_minimal_box_containing_motion_range(size, start, stop):
    actual = compute_entry_bounds(kernel=f"motion:{start}-{stop}", kernel_size=size, strength=0.3)
    np.testing.assert_allclose(
        actual,
        independent_reference.compute_covering_box(independent_reference.sweep_line_kernels(start, stop, size), 0.3),
        atol=1e-15,
    )


@pytest.mark.parametrize("name", ["motion:30", "box", "defocus", "gaussian", "sharpen", "random:0.5"])
def test_cover_box_contains_restricted_set(name):
    lower, upper = compute_entry_bounds(kernel=name, strength=0.4)
    segment = build_config(kernel=name, strength=0.4, family="restricted").default_kernel_box
    assert (segment.lower.tolist(), segment.upper.tolist()) == ([0], [0.4])
    for z in np.linspace(0, 0.4, 5):
        assert (lower <= z * segment.basis[0]).all() and (z * segment.basis[0] <= upper).all()


def test_expand_grids_deduplicates_equivalent_configs():
    grid = Grid(
        kernel=["motion:30", "Motion:210", "motion:30.0-30", "motion:30+motion:30", "none", "identity"],
        kernel_size=[5, 5],
        strength=[1, "2/2", 0],
        noise=[0, 0.5, "1/2"],
        coverage=[1, 0],
    )
    assert [config.perturbation.type for config in expand_grids([grid, grid])] == ["universal", "dual", "noise"]


def test_expand_grids_rejects_too_many_configs():
    with pytest.raises(InputError, match="10,100 combinations, past the limit of 10,000"):
        expand_grids([Grid(strength=np.linspace(0, 1, 101), noise=np.linspace(0, 1, 100))])
