"""fastai's distrib_ctx on two CPU processes."""

import os
import socket

import numpy as np
import torch
from fastai.distributed import DistributedDL
from learners import learner
from runs import batches


def worker(rank, port):
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_PORT=port, ACCELERATE_USE_CPU="true")
    torch.distributed.init_process_group("gloo")
    DistributedDL._broadcast = lambda self, value, _: value  # fastai's own needs CUDA
    torch.manual_seed(0)
    learn = learner(batches(24, nan_at=[20]))  # in rank 1's half
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(1)
    record = learn.grad_stats.record
    assert record.names[0] == "encoder.0.weight" and len(record.steps) == 9 and record.stop_reason
    assert all(p.isfinite().all() for p in learn.model.parameters())
    torch.distributed.all_gather_object(everyone := [None, None], record.arrays)
    np.testing.assert_equal(*everyone)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    torch.multiprocessing.start_processes(worker, (port,), 2, start_method="fork")
