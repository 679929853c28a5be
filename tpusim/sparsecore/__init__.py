"""The SparseCores, which look embeddings up beside the TensorCores."""

from tpusim.sparsecore.functions import adagrad, lookup, sgd
from tpusim.sparsecore.job import Job, Lookup, Options, Update
from tpusim.sparsecore.record import Record
from tpusim.sparsecore.running import debug, run
from tpusim.sparsecore.sharing import hbm_load

__all__ = [
    "Job",
    "Lookup",
    "Options",
    "Record",
    "Update",
    "adagrad",
    "debug",
    "hbm_load",
    "lookup",
    "run",
    "sgd",
]
