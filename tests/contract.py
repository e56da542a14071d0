"""The kernel contract, as checks that any kernel on any device must pass."""

import numpy as np
import pytest
import torch
from reference import assert_matches, statistics

from grad_plugins.measure.sums import derive

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Contract:
    device = "cpu"
    largest = 200_000
    rounds = 30
    floor = 1e-12
    dtypes = DTYPES

    def measure(self, tensors):
        tensors = [tensor.to(self.device) for tensor in tensors]
        stats = derive(self.kernel(tensors)(tensors), np.ones(len(tensors), bool))
        return [{key: values[i] for key, values in stats.items()} for i in range(len(tensors))]

    def check(self, tensors):
        tensors = [tensor for tensor in tensors if tensor.dtype in self.dtypes]
        for found, tensor in zip(self.measure(tensors), tensors, strict=True):
            assert_matches(found, tensor, floor=self.floor)

    def test_every_type_across_its_range(self):
        self.check(
            [
                (torch.randn(3001, dtype=torch.float64) * 10.0**power).to(dtype)
                for dtype in DTYPES
                for power in ((-7, -4, 0, 4) if dtype == torch.float16 else range(-30, 31, 10))
            ]
        )

    def test_random_sizes_offsets_and_sparsity(self):
        random = np.random.default_rng(0)
        tensors = []
        for _ in range(self.rounds):
            size = int(self.largest ** random.random()) + 1
            x = torch.randn(size).pow(random.choice([1, 3])) + random.choice([0, 0.5, 30])
            x *= torch.rand(size) >= random.choice([0, 0.5, 0.99])
            tensors.append(x.to(DTYPES[random.integers(4)]))
        self.check(tensors)

    def test_deviation_far_below_the_mean(self):
        self.check([1000 + 1e-3 * torch.randn(self.largest), torch.full((self.largest,), 0.1)])

    def test_mean_that_cancels(self):
        x = torch.randn(self.largest // 100, 100)
        self.check([x - x.mean(0)])

    def test_one_huge_element_first(self):
        x = torch.randn(5000) * 1e-20
        x[0] = 1e25
        self.check([x, x.flip(0)])

    def test_channels_last_and_transposed(self):
        x = torch.randn(4, 8, 3, 3)
        self.check([x.contiguous(memory_format=torch.channels_last), x.transpose(0, 1)])

    def test_start_that_is_not_aligned(self):
        self.check([torch.randn(9001, device=self.device).to(dtype)[1:] for dtype in DTYPES])

    def test_empty_and_scalar(self):
        empty, scalar = self.measure([torch.empty(0, 3), torch.tensor(-2.0)])
        assert set(empty.values()) == {0}
        assert (scalar["norm"], scalar["mean"], scalar["std"]) == (2, -2, 0)

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
    def test_nonfinite_values_are_counted_and_never_hidden(self, bad):
        tensors = []
        for dtype in self.dtypes:
            for places in ([0], [2500], [4098], [0, 17, 4000]):
                tensors.append(torch.randn(4099).index_fill(0, torch.tensor(places), bad).to(dtype))
        for found, tensor in zip(self.measure(tensors), tensors, strict=True):
            expected = statistics(tensor)
            for stat in ("nonfinite", "norm", "mean_abs", "max_abs"):
                np.testing.assert_equal(found[stat], expected[stat], err_msg=stat)

    def test_new_tensors_on_each_call(self):
        first, second = (torch.full((70_000,), v, device=self.device) for v in (1.0, 2.0))
        kernel = self.kernel([first])
        tables = [kernel([tensor]) for tensor in (first, second, first)]
        assert [derive(t, np.ones(1, bool))["mean"].item() for t in tables] == pytest.approx(
            [1, 2, 1]
        )
