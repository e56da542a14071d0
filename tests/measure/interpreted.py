"""The contract on the Triton kernel, run by test_kernels.py under TRITON_INTERPRET=1."""

from contract import Contract

from grad_plugins.measure.cuda import CudaKernel


class TestInterpreted(Contract):
    kernel = staticmethod(CudaKernel)
    largest = 40_000
    rounds = 12
    floor = 1e-11
