import pickle

import numpy as np

import tpusim
from tpusim import kernels


def test_a_validation_pickles_without_its_program():
    x = np.full((8, 8), 1e30, np.float32)
    check = tpusim.validate(lambda a, b: kernels.matmul(a, b), x, x, reference=lambda a, b: a @ b)
    assert pickle.loads(pickle.dumps(check)).overflows.count == 64
