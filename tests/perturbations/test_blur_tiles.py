"""`--blur` sets: parsing, kernels, tiles, and the containment of independently computed blurs in oriented boxes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import scipy.optimize

from blur_formulas import make_blur_kernel
from dualvnn.errors import InputError
from dualvnn.input_format import InputFormat
from dualvnn.perturbations.blurs import isotropic, motion
from dualvnn.perturbations.blurs.blur_sets import parse_blur_set
from dualvnn.perturbations.blurs.oriented_boxes import build_tile_box
from dualvnn.perturbations.blurs.ranges import BlurRange
from dualvnn.perturbations.blurs.tiles import format_tile, split_into_tiles
from dualvnn.perturbations.configs import Perturbation
from dualvnn.perturbations.lowering import lower_perturbation
from independent_reference import ASYMMETRIC_KERNEL, SCIPY_PADDING_MODES, make_identity_kernel

IMAGE = scipy.ndimage.gaussian_filter(np.random.RandomState(0).rand(3, 11, 13), (0, 0.7, 0.7))
INPUT_FORMAT = InputFormat(shape=IMAGE.shape, layout="hwc", mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))
TOLERANCE = 1e-10  # of the quadrature
TILINGS = [
    ("motion:length=4", 1),
    ("motion:length=4", 6),
    ("motion:length=5.5,angle=-20-110", 4),
    ("motion:length=7,angle=33", 2),
    ("gaussian:sigma=1.2", 1),
    ("gaussian:sigma=1", 4),
    ("defocus:radius=2.7", 1),
    ("defocus:radius=2.5", 4),
]


def list_test_parameters(blur_range, rng, random_count):
    """Return (amount, angle) at the ends of `blur_range`, at pixel boundaries, and at random points."""
    (min_amount, max_amount), (start, stop) = blur_range.amounts, blur_range.angles or (0, 0)
    boundary_amounts = [2, 4, 8**0.5] if blur_range.angles else [0.5, 0.5**0.5, 1.5, 2.5**0.5, 2.5]
    amounts = {min_amount, max_amount, *(amount for amount in boundary_amounts if min_amount < amount < max_amount)}
    angles = {start, stop, *(angle for angle in (0, 30, 45, 90) if start < angle < stop)}
    random_points = rng.uniform((min_amount, start), (max_amount, stop), (random_count, 2))
    random_points[::2, 0] = max_amount  # extremes lie mostly on this edge
    return [*itertools.product(amounts, angles), *random_points[1::2], *random_points[:: 2 if start < stop else 1000]]


def compute_violation(box, kernels):
    """Return by how much any of `kernels` lies outside the span of `box` or its bounds."""
    differences = (kernels - make_identity_kernel(kernels.shape[1:])).reshape(len(kernels), -1)
    basis = box.basis.reshape(len(box), -1)
    coordinates = np.linalg.lstsq(basis.T, differences.T)[0].T
    residual = abs(coordinates @ basis - differences).max()
    return max(residual, (box.lower - coordinates).max(), (coordinates - box.upper).max())


@pytest.mark.parametrize("padding", SCIPY_PADDING_MODES)
@pytest.mark.parametrize(("spec", "tile_count"), TILINGS)
def test_tiles_contain_blurred_images(spec, tile_count, padding):
    blur_set, rng = parse_blur_set(spec), np.random.RandomState(len(spec + padding))
    side = blur_set.parts[0].kernel_shape[0]
    perturbation = Perturbation(type="universal", family="universal", padding=padding)
    for tile in split_into_tiles(blur_set, tile_count):
        box = build_tile_box(blur_set, tile, IMAGE, padding)
        affine_set = lower_perturbation(perturbation, box, IMAGE, INPUT_FORMAT, "")
        assert box.sum_range == pytest.approx((1, 1))
        for amount, angle in list_test_parameters(tile[0], rng, 6):
            # The wider matrix also shows that the kernel's side is large enough.
            kernel = make_blur_kernel(spec.partition(":")[0], amount, angle, side + 2 * ("gaussian" not in spec))
            blurred = scipy.ndimage.convolve(IMAGE, kernel[None], mode=SCIPY_PADDING_MODES[padding])
            offset = INPUT_FORMAT.flatten_images(
                INPUT_FORMAT.normalise_pixels(blurred) - INPUT_FORMAT.normalise_pixels(IMAGE)
            )
            z = np.linalg.lstsq(affine_set.generators.T, offset)[0]
            np.testing.assert_allclose(z @ affine_set.generators, offset, rtol=0, atol=TOLERANCE)
            assert (affine_set.bounds[0] - TOLERANCE <= z).all() and (z <= affine_set.bounds[1] + TOLERANCE).all()


@pytest.mark.parametrize("spec", ["motion:length=4,angle=10-80", "gaussian:sigma=1", "defocus:radius=2.2"])
@pytest.mark.parametrize("interval_count", [None, 8])
def test_containment_between_samples_needs_widening(spec, interval_count, monkeypatch):
    if interval_count:  # with few samples, the bound does most of the work
        monkeypatch.setattr(motion, "_INTERVAL_COUNT", interval_count)
        monkeypatch.setattr(isotropic, "_INTERVAL_COUNT", interval_count)
    blur_set, rng = parse_blur_set(spec), np.random.RandomState(1)
    (blur,), (tile,) = blur_set.parts, split_into_tiles(blur_set, 1)
    amounts = np.append(rng.uniform(0, blur.max_amount, 20_000), np.full(2000, blur.max_amount))
    angles = rng.uniform(*blur.angles or (0, 0), len(amounts))
    widened_box = build_tile_box(blur_set, tile, IMAGE)
    compute_enclosure = type(blur).compute_enclosure
    monkeypatch.setattr(type(blur), "compute_enclosure", lambda *args: replace(compute_enclosure(*args), error_bound=0))
    sampled_box = build_tile_box(blur_set, tile, IMAGE)

    # The library's kernels only locate the extremes. The kernels that are tested come from the formulas.
    coordinates = blur.build_kernels(amounts, angles).reshape(len(amounts), -1) @ np.linalg.pinv(
        sampled_box.basis.reshape(len(sampled_box), -1)
    )
    extreme_kernels = np.array(
        [
            make_blur_kernel(spec.partition(":")[0], amounts[index], angles[index], blur.kernel_shape[0])
            for index in {*coordinates.argmin(axis=0), *coordinates.argmax(axis=0)}
        ]
    )
    assert compute_violation(widened_box, extreme_kernels) < TOLERANCE
    assert compute_violation(sampled_box, extreme_kernels) > 100 * TOLERANCE


@pytest.mark.parametrize("seed", range(6))
def test_random_ranges_satisfy_error_bound(seed, monkeypatch):
    """With one interval, a range's kernels are within `error_bound` of the convex hull of its corners."""
    monkeypatch.setattr(motion, "_INTERVAL_COUNT", 1)
    monkeypatch.setattr(isotropic, "_INTERVAL_COUNT", 1)
    rng = np.random.RandomState(seed)
    for blur, _ in itertools.product(
        parse_blur_set("motion:length=7+gaussian:sigma=1+defocus:radius=3").parts, range(5)
    ):
        width = 10 ** rng.uniform(-2, -0.5)
        min_amount, start = rng.uniform(0, blur.max_amount - width), rng.uniform(-180, 180)
        angles = (start, start + 30 * width) if blur.angles else None
        blur_range = BlurRange(amounts=(min_amount, min_amount + width), angles=angles)
        enclosure = blur.compute_enclosure(blur_range)
        kernel = blur.build_kernel(rng.uniform(*blur_range.amounts), rng.uniform(*angles or (0, 0))).ravel()
        corners = enclosure.samples.reshape(len(enclosure.samples), -1).T
        costs = np.append(np.zeros(corners.shape[1]), np.ones(2 * kernel.size))
        constraints = np.vstack([np.hstack([corners, np.eye(kernel.size), -np.eye(kernel.size)]), 1 - costs])
        distance = scipy.optimize.linprog(costs, A_eq=constraints, b_eq=np.append(kernel, 1)).fun
        assert distance <= enclosure.error_bound + 1e-9


def test_random_motion_ranges_span_their_kernels():
    rng, blur_set = np.random.RandomState(2), parse_blur_set("motion:length=9")
    for _ in range(25):
        lengths, start = np.sort(rng.uniform(0, 9, 2)), rng.choice([rng.uniform(-360, 200), 45 * rng.randint(-4, 4)])
        angles = start, start + rng.choice([0, 45, rng.uniform(0, 150)])
        box = build_tile_box(blur_set, (BlurRange(amounts=tuple(lengths), angles=angles),))
        kernels = blur_set.parts[0].build_kernels(np.full(300, lengths[1]), rng.uniform(*angles, 300))
        assert compute_violation(box, kernels) < TOLERANCE


@pytest.mark.parametrize(
    ("spec", "amount"), [("motion:length=4", 3), ("gaussian:sigma=1", 0.7), ("defocus:radius=2", 1)]
)
def test_slack_shrinks_quadratically(spec, amount):
    blur_set, slacks = parse_blur_set(spec), []
    for width in (0.1, 0.01):
        angles = (20, 20 + 20 * width) if "motion" in spec else None
        box = build_tile_box(blur_set, (BlurRange(amounts=(amount, amount + width), angles=angles),), IMAGE)
        slacks.append((box.upper - box.lower)[2 if angles else 1 :].sum())
    assert slacks[0] / slacks[1] > 70


@pytest.mark.parametrize("tile_count", [1, 2, 3, 7, 20])
def test_tiles_cover_union(tile_count, tmp_path):
    np.save(tmp_path / "shake.npy", [ASYMMETRIC_KERNEL, 1.1 * ASYMMETRIC_KERNEL[::-1], ASYMMETRIC_KERNEL[:, ::-1]])
    blur_set = parse_blur_set(f"motion:length=3+gaussian:sigma=0.6+{tmp_path}/shake.npy")
    tiles, rng = split_into_tiles(blur_set, tile_count), np.random.RandomState(tile_count)
    assert len(tiles) == tile_count
    points = [(0, rng.uniform(0, 3), rng.uniform(0, 180)) for _ in range(8)]
    points += [(1, sigma, 0) for sigma in (0, 0.37, 0.6)] + [(2, index, 0) for index in range(3)]
    for part, amount, angle in points:
        (tile, *_) = (
            tile
            for tile in tiles
            for blur_range in tile
            if blur_range.part == part
            and blur_range.amounts[0] <= amount <= blur_range.amounts[1]
            and (part or blur_range.angles[0] <= angle <= blur_range.angles[1])
        )
        box = build_tile_box(blur_set, tile, IMAGE)
        if part < 2:
            kernel = make_blur_kernel(["motion", "gaussian"][part], amount, angle, 5)
        else:
            kernel = np.pad(np.load(tmp_path / "shake.npy")[amount], [((box.basis.shape[1] - 3) // 2,), (0,)])
        assert compute_violation(box, kernel[None]) < TOLERANCE


def test_flat_image_and_identity_set():
    blur_set = parse_blur_set("motion:length=3")
    box = build_tile_box(blur_set, split_into_tiles(blur_set, 1)[0], np.zeros((1, 8, 8)))
    assert compute_violation(box, make_blur_kernel("motion", 2.2, 71, 5)[None]) < TOLERANCE
    for spec in ("motion:length=0", "gaussian:sigma=0", "defocus:radius=0.5"):
        blur_set = parse_blur_set(spec)
        assert len(build_tile_box(blur_set, split_into_tiles(blur_set, 1)[0], IMAGE)) == 0
        with pytest.raises(InputError, match="too few distinct kernels for 2 tiles"):
            split_into_tiles(blur_set, 2)


def test_canonical_text_and_serialisation():
    blur_set = parse_blur_set(" Motion: angle=-10-10.50, length=4.0 + defocus:radius=.75+motion:length=2,angle=5-200")
    assert str(blur_set) == "motion:length=4,angle=-10-10.5+defocus:radius=0.75+motion:length=2"
    assert parse_blur_set(str(blur_set)) == blur_set
    (tile,) = split_into_tiles(blur_set, 1)
    assert format_tile(blur_set, tile[:2]) == "length 0 to 4, angle -10 to 10.5; radius 0 to 0.75"
    assert all(BlurRange.model_validate_json(blur_range.model_dump_json()) == blur_range for blur_range in tile)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("motion:length=-1", "negative length"),
        ("motion:length=4,angle=45-0", "reversed. Write angle=0-45"),
        ("motion:length=4,angle=400", "outside -360 to 360"),
        ("motion:0-45", "Write it as motion:length=4"),
        ("motion:length=4,length=5", "cannot read"),
        ("motion:length=nan", "cannot read"),
        ("gaussian:sigma=1,angle=3", "cannot read"),
        ("gaussian:sigma=11", "67x67 kernel, more than the limit"),
        ("gausian:sigma=1", "Did you mean 'gaussian'"),
        ("motion:length=1+", "there is no blur ''"),
        ("missing.npy", "cannot read the kernel file"),
    ],
)
def test_invalid_spec_is_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        parse_blur_set(spec)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((3, 3)), r"shape \[3, 3\]"),
        (np.ones((2, 4, 3)), "odd"),
        (np.ones((0, 3, 3)), "no values"),
        (np.full((1, 3, 3), np.nan), "finite"),
        (np.ones((1, 3, 3), complex), "complex"),
        (np.ones((10_001, 1, 1)), "limit of 10,000"),
    ],
)
def test_invalid_kernel_file_is_rejected(array, message, tmp_path):
    np.save(tmp_path / "kernels.npy", array)
    with pytest.raises(InputError, match=message):
        parse_blur_set(str(tmp_path / "kernels.npy"))


def test_kernel_larger_than_image_is_rejected():
    with pytest.raises(InputError, match="13x13 kernel, which is larger than the 11x13 image"):
        parse_blur_set("motion:length=2+gaussian:sigma=2").validate_image_shape(IMAGE.shape)
