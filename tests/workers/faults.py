"""Wrong programs, with the error and the words that each must get. The benchmark times them."""

import ctypes
import os
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from helpers import CollectiveError, WorkerError, launch

FAULTS = {}


def fault(error, *words, rank=None):
    def register(fn):
        FAULTS[fn.__name__] = fn, error, words, rank
        return fn

    return register


@fault(WorkerError, "ValueError: bad batch", 'raise ValueError("bad batch")', rank=1)
def raises_after_its_peer_has_lost_it():
    try:
        if dist.get_rank() == 1:
            raise ValueError("bad batch")
        dist.barrier()
    finally:
        dist.destroy_process_group()
        time.sleep(0.4 * int(os.environ["RANK"]))


@fault(WorkerError, "called sys.exit(3) in exits", "Use `return`", rank=1)
def exits():
    if dist.get_rank() == 1:
        sys.exit(3)
    dist.barrier()


@fault(WorkerError, "rank 1 ", "after all_reduce(1 x float32) in is_killed", rank=1)
def is_killed():
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1:
        psutil.Process().kill()
    dist.barrier()


@fault(WorkerError, "in crashes", "ctypes.string_at(0)", rank=1)
def crashes():
    if dist.get_rank() == 1:
        ctypes.string_at(0)
    dist.barrier()


@fault(WorkerError, "cannot be pickled", "Return numbers", rank=1)
def returns_a_lock():
    return threading.Lock() if dist.get_rank() == 1 else None


@fault(WorkerError, "return its `.module`", rank=0)
def returns_the_wrapper():
    model = DDP(nn.Linear(1, 1))
    return model if dist.get_rank() == 0 else None


@fault(WorkerError, "launch was called inside a rank", "launch(print)", rank=0)
def launches():
    if dist.get_rank() == 0:
        launch(print)


@fault(WorkerError, "Remove your own call", rank=0)
def initializes_again():
    if dist.get_rank() == 0:
        dist.init_process_group("gloo")


@fault(
    CollectiveError, "1st collective", "rank 0: all_reduce(1 x", "rank 1: barrier()", "same order"
)
def different_collectives():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    else:
        dist.barrier()


@fault(CollectiveError, "rank 0: all_reduce(4 x", "rank 1: all_reduce(404 x", "same size")
def different_sizes():
    dist.all_reduce(torch.ones(4 + 400 * dist.get_rank()))


@fault(CollectiveError, "4 x float32", "4 x int32", "dtype")
def different_dtypes():
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][dist.get_rank()]))


@fault(CollectiveError, "rank 1: all_reduce(1 x float32, op=MAX)", "reduce operation")
def different_reductions():
    dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])


@fault(CollectiveError, "from rank 0", "from rank 1", "root")
def different_roots():
    dist.broadcast(torch.ones(1), src=dist.get_rank())


@fault(CollectiveError, "rank 0: has returned", "dist.barrier()", "early `return`")
def returns_early():
    if dist.get_rank() == 1:
        dist.barrier()


@fault(CollectiveError, "rank 0: has returned", ".backward()", "model.join()")
def uneven_batch_counts():
    model = DDP(nn.Linear(3, 3))
    for _ in range(3 + dist.get_rank()):
        model(torch.randn(4, 3)).sum().backward()


@fault(CollectiveError, "rank 0: broadcast(", "model.eval()", "rank 1: barrier()", "model.module")
def validates_on_rank_0():
    model = DDP(nn.BatchNorm1d(3))
    model(torch.randn(4, 3)).sum().backward()
    if dist.get_rank() == 0:
        with torch.no_grad():
            model.eval()(torch.randn(4, 3))
    dist.barrier()


@fault(CollectiveError, "rank 0: broadcast(", "rank 1: broadcast(", "model.module")
def validates_on_rank_0_while_the_others_train_on():
    model = DDP(nn.BatchNorm1d(3))
    for _ in range(2):
        model.train()(torch.randn(4, 3)).sum().backward()
        if dist.get_rank() == 0:
            with torch.no_grad():
                model.eval()(torch.randn(4, 3))


@fault(CollectiveError, "rank 0: recv(1 x float32, from rank 1)", "dist.recv(", "send first")
def all_receive():
    dist.recv(torch.ones(1), src=1 - dist.get_rank())


@fault(CollectiveError, "rank 0: has returned", "rank 1: recv(1 x float32, from any rank)")
def waits_for_a_request_that_nobody_answers():
    if dist.get_rank() == 1:
        request = dist.irecv(torch.ones(1))
        request.wait()


@fault(CollectiveError, "send(2 x float32, to rank 1)", "recv(5 x float32, from rank 0)")
def receives_another_size():
    if dist.get_rank() == 0:
        dist.send(torch.ones(2), 1)
    else:
        dist.recv(torch.ones(5), 0)


@fault(CollectiveError, "none can go on", "ranks 0, 1: all_reduce(", "group=groups[")
def different_groups():
    groups = dist.new_group(), dist.new_group()
    dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()])


@fault(CollectiveError, "rank 0: new_group()", "rank 1: barrier()", "Create groups")
def creates_a_group_alone():
    if dist.get_rank() == 0:
        dist.new_group()
    dist.barrier()
