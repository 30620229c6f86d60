"""Kernels for CPUs, compiled by Numba from explicit vector code. `backend.py` is the way in."""

from twostroke.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
