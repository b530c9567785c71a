"""Perturbation configs, kernels, degradations, and their lowering to an affine set."""
