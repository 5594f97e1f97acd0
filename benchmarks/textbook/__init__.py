"""Textbook algorithms in plain Python and NumPy, each with a small and a large problem."""

from . import calculus, discrete, inference, linear_systems, minimization, roots, spectra
from .case import Case

__all__ = ["CASES", "Case"]

CASES: list[Case] = [
    *roots.CASES,
    *linear_systems.CASES,
    *spectra.CASES,
    *calculus.CASES,
    *minimization.CASES,
    *inference.CASES,
    *discrete.CASES,
]
