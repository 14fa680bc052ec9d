"""The aligned multi-task Gaussian process, for related time series that run on different clocks."""

__lazy_modules__ = [
    "amtgp.borrowing.transfer",
    "amtgp.kernels.aligned",
    "amtgp.models.aligned",
    "amtgp.models.likelihood",
    "amtgp.models.monotonic",
    "amtgp.warps.process",
]

from amtgp import datasets
from amtgp.borrowing.transfer import Transfer, transfer
from amtgp.fitting import fit
from amtgp.kernels.aligned import AlignedMultitaskKernel
from amtgp.models.aligned import AlignedMTGP
from amtgp.models.likelihood import SeriesLikelihood
from amtgp.models.monotonic import MonotonicGP
from amtgp.registration.result import Registration, register
from amtgp.results.result import Result, load
from amtgp.warps.process import FlowWarp

__all__ = [
    "AlignedMTGP",
    "AlignedMultitaskKernel",
    "FlowWarp",
    "MonotonicGP",
    "Registration",
    "Result",
    "SeriesLikelihood",
    "Transfer",
    "datasets",
    "fit",
    "load",
    "register",
    "transfer",
]
