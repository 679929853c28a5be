"""The SparseCores, which look embeddings up beside the TensorCores."""

from tpusim.sparsecore.embedding_bags import adagrad, lookup, sgd
from tpusim.sparsecore.hbm_contention import hbm_load
from tpusim.sparsecore.job import Job, Lookup, Options, Update
from tpusim.sparsecore.job_record import Record
from tpusim.sparsecore.runner import debug, run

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
