"""Run a TPU kernel with no TPU, and get the bits, the cycles, and why."""

import lazy_loader

from tpusim import errors as errors

__version__ = "0.1.0"

# `__init__.pyi` lists the public names. Each is imported on first use,
# because Numba takes a second to load.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from tpusim import *` leaves out the subpackages.
__all__ = sorted(set(_names) - {"fleet", "kernels", "lang", "mxu", "nn", "pod", "sparsecore"})
