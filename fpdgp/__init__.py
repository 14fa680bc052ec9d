"""Transfer to a Gaussian process from any predictive distribution, by fully probabilistic design."""

__lazy_modules__ = ["fpdgp.layer", "fpdgp.term"]

from fpdgp.belief import Belief, Source
from fpdgp.files import load
from fpdgp.fitting import fit
from fpdgp.layer import FPDTransfer
from fpdgp.portable import PortableSource
from fpdgp.prediction import Prediction
from fpdgp.result import Result
from fpdgp.sources import SourceError, tabulate
from fpdgp.term import FPDTerm

__all__ = [
    "Belief",
    "FPDTerm",
    "FPDTransfer",
    "PortableSource",
    "Prediction",
    "Result",
    "Source",
    "SourceError",
    "fit",
    "load",
    "tabulate",
]
