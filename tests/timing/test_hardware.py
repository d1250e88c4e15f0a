"""Slow hardware. Its clock is simulated, so every time is exact, and can be worked out by hand."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

from helpers import WorkerError, launch, record_collectives, timing, views


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4))).double()


def samples():
    return torch.linspace(-1, 1, 8 * 50, dtype=torch.float64).view(8, 50)


@pytest.fixture(scope="module")
def runs():
    def train():
        model = DDP(layers(), bucket_cap_mb=20_000 / 2**20)
        mine = samples().chunk(2)[dist.get_rank()]
        speed = {"gpu_seconds": 0.001 * (1 + 2 * dist.get_rank()), "latency": 0.01}
        with timing.slow_hardware(model, **speed, bandwidth=2e6) as run:
            for x in DataLoader([mine] * 3, batch_size=None):
                model.zero_grad()
                with record_collectives() as log:
                    model(x).square().mean().backward()
                run.step()
        return run.times, [p.grad for p in model.parameters()], log

    return launch(train)


def test_the_gradients_and_the_collectives_are_stock_ddps(runs):
    (model := layers())(samples()).square().mean().backward()
    for _, gradients, log in runs:
        torch.testing.assert_close(gradients, [p.grad for p in model.parameters()])
        assert [(call.name, call.nbytes) for call in log] == [("all_reduce", 20_000)] * 4


def test_what_is_recorded(runs):
    for times, _, _ in runs:
        [step] = times.timeline
        assert [span.name for span in step.compute] == ["forward"] * 4 + ["backward"] * 4
        assert [span.name for span in step.communication] == ["all_reduce"] * 4
        assert sum(step.parts.values()) == pytest.approx(step.seconds)
    # The slow rank's 12 units of 12 ms, and then the last bucket: its latency and its bytes.
    assert runs[1][0].step == pytest.approx(0.144 + 0.01 + 0.01)


def test_the_timeline_has_a_row_for_each_part(runs):
    picture = views.steps({"two ranks": timing.Report([times for times, _, _ in runs])}, "Title")
    assert picture.alt.endswith("rows for the GPU, link of rank 0, 1. A step takes 164 ms.")
    assert [len(bars.get_paths()) for bars in picture.axes[0].collections[:2]] == [8, 4]


def test_what_waits_for_the_gpu_and_that_nothing_stays_patched():
    def patched():
        return torch.Tensor.item, torch.cuda.synchronize, DataLoader.__iter__, time.sleep

    def work():
        model, seconds, stock = nn.Linear(1, 1), [], patched()
        waits = lambda y: y.item(), bool, lambda _: torch.cuda.synchronize(), torch.Tensor.exp
        with timing.slow_hardware(model, gpu_seconds=3600, warm_up=0):
            for wait in waits:
                start = time.perf_counter()
                wait(model(torch.ones(1)))
                seconds.append(round(time.perf_counter() - start, 3))
        return seconds, stock == patched() and not model._forward_hooks

    assert launch(work, world_size=1) == [([3600, 3600, 3600, 0], True)]


def test_a_collective_stops_the_gpu_and_not_python():
    def seconds(async_op):
        model, x = nn.Linear(1, 1), torch.ones(1)
        with timing.slow_hardware(model, gpu_seconds=1, latency=10, warm_up=0) as run:
            start = time.perf_counter()
            time.sleep(100 * dist.get_rank())
            work = dist.all_reduce(torch.ones(1), async_op=async_op)
            in_python = time.perf_counter() - start
            model(x)
            if work:
                work.wait()
            model(x)
            run.step()
        return round(in_python, 3), run.times.step

    # Rank 1 arrives at 100 s, so the collective ends at 110. A layer can run beside an async one.
    assert launch(seconds, False) == [(0, 112), (100, 112)]
    assert launch(seconds, True) == [(0, 111), (100, 111)]


@pytest.mark.parametrize("workers, step", [(0, 3 + 5), (1, 5), (2, 3)])
def test_workers_load_ahead(workers, step):
    def work():
        model = nn.Linear(1, 1)
        loader = DataLoader(range(8), num_workers=workers, collate_fn=lambda i: time.sleep(5) or i)
        with timing.slow_hardware(model, gpu_seconds=1) as run:
            read = []
            for batch in loader:
                model(torch.ones(1)).backward()
                run.step()
                read += batch
        return read, run.times.step, run.times.loader

    assert launch(work, world_size=1) == [(list(range(8)), step, step - 3)]


def test_another_thread_keeps_the_real_clock():
    def work():
        with timing.slow_hardware(nn.Linear(1, 1)):
            start = time.perf_counter()
            (thread := threading.Thread(target=lambda: time.sleep(0.01))).start()
            thread.join()
            return time.perf_counter() - start

    assert launch(work, world_size=1) == [0]


class Stream(IterableDataset):
    pass


def test_hooks_and_other_collectives_keep_their_results():
    def work():
        model = DDP(nn.Linear(1, 1))
        model.register_comm_hook(None, fp16_compress_hook)
        with timing.slow_hardware(model, latency=0.001, warm_up=0) as run:
            model(mine := torch.tensor([1.0 + dist.get_rank()])).sum().backward()
            dist.all_gather(gathered := [torch.zeros(1), torch.zeros(1)], mine)
            dist.barrier()
            run.step()
        names = [span.name for span in run.times.timeline[0].communication]
        return model.module.weight.grad.item(), torch.cat(gathered).tolist(), names

    assert launch(work) == [(1.5, [1, 2], ["all_reduce", "all_gather", "barrier"])] * 2


@pytest.mark.parametrize(
    ("options", "act", "words"),
    [
        ({"bandwidth": 0}, print, "bandwidth more than 0"),
        ({}, lambda run: (run.step(), run.times), "first 2 steps are a warm-up"),
        ({}, lambda _: dist.gather(torch.ones(1), [torch.ones(1)]), "but not gather"),
        ({}, lambda _: list(DataLoader(Stream(), num_workers=1)), "of an IterableDataset"),
    ],
)
def test_bad_input(options, act, words):
    def work():
        with timing.slow_hardware(nn.Linear(1, 1), **options) as run:
            act(run)

    with pytest.raises(WorkerError, match=words):
        launch(work, world_size=1)
