"""The `--blur` kernels, computed from their definitions by SciPy's quadrature. This imports nothing from dualvnn."""

import math

import numpy as np
import scipy.integrate


def make_motion_kernel(length, angle, side):
    offsets = np.arange(side) - side // 2
    sine, cosine = math.sin(math.radians(angle)), math.cos(math.radians(angle))

    def evaluate_integrand(fraction):
        t = fraction * length
        return np.outer(np.maximum(0, 1 - abs(offsets - t * sine)), np.maximum(0, 1 - abs(offsets - t * cosine)))

    kinks = [k / (length * slope) for k in offsets for slope in (sine, cosine) if abs(k) < abs(length * slope) / 2]
    return scipy.integrate.quad_vec(evaluate_integrand, -0.5, 0.5, points=kinks, epsabs=1e-13, quadrature="gk15")[0]


def make_gaussian_kernel(sigma, side):
    offsets = np.arange(side) - side // 2
    profile = np.exp(-(offsets**2) / (2 * sigma**2)) if sigma else 1.0 * (offsets == 0)
    return np.outer(profile, profile) / profile.sum() ** 2


def make_defocus_kernel(radius, side):
    """Integrate, for each pixel, the length of the disc's vertical chords in it, with x = radius sin(phi)."""
    offsets = np.arange(side) - side // 2
    if not radius:
        return np.outer(offsets == 0, offsets == 0) * 1.0

    def evaluate_integrand(phi):
        x, half_chord = radius * math.sin(phi), radius * math.cos(phi)
        lengths = np.maximum(0, np.minimum(offsets + 0.5, half_chord) - np.maximum(offsets - 0.5, -half_chord))
        return np.outer(lengths, offsets == round(x)) * half_chord

    edges = [edge / radius for edge in abs(offsets) + 0.5 if edge < radius]
    kinks = [sign * function(edge) for edge in edges for sign in (-1, 1) for function in (math.asin, math.acos)]
    areas = scipy.integrate.quad_vec(evaluate_integrand, -math.pi / 2, math.pi / 2, points=kinks, epsabs=1e-13)[0]
    return areas / (math.pi * radius**2)


def make_blur_kernel(kind, amount, angle, side):
    if kind == "motion":
        return make_motion_kernel(amount, angle, side)
    return {"gaussian": make_gaussian_kernel, "defocus": make_defocus_kernel}[kind](amount, side)
