"""`read_trace`, on traces that are recorded here, and on written ones whose times are known."""

import gzip
import json
import os
import re
import time

import nbformat
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from helpers import launch, views
from helpers.cli import main
from helpers.timing import read_trace, trace_files, traces
from tests.material import ROOT

NEW = {"kernel": "kernel", "mark": "user_annotation", "collective": "ncclDevKernel_AllReduce(int)"}
OLD = {"kernel": "Kernel", "mark": "Operator", "collective": "ncclKernel_AllReduce_RING_LL"}
ROCM = NEW | {"collective": "void rcclGenericKernel<2, false>(ncclDevComm*)"}
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def trace(compute=((20, 40), (30, 50)), link=((45, 90),), rank=0, size=1, names=NEW, steps=(3, 4)):
    """Steps of 100 ms that each load for 15 ms. Spans are in ms from the step's start."""
    events = [{"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "GPU"}}]
    for number in steps:
        spans = [(names["mark"], f"ProfilerStep#{number}", 0, 100), (names["mark"], LOADER, 0, 15)]
        spans += [("gpu_user_annotation", f"ProfilerStep#{number}", 20, 90)]
        spans += [(names["kernel"], "gemm", *span) for span in compute]
        spans += [(names["kernel"], names["collective"], *span) for span in link]
        spans += [("cuda_runtime", "cudaLaunchKernel", 1, 2)]
        for category, name, start, end in spans:
            when = {"ts": 1.7e15 + 1000 * (100 * number + start), "dur": 1000 * (end - start)}
            when["args"] = {"correlation": number}
            events.append({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 0, **when})
    return {"distributedInfo": {"rank": rank, "world_size": size}, "traceEvents": events}


def write(folder, *contents):
    for index, content in enumerate(contents):
        (folder / f"{index}.json").write_text(json.dumps(content))
    return folder


def milliseconds(rank):
    times = rank.step, rank.compute, rank.communication, rank.exposed, rank.loader
    return [1000 * seconds for seconds in times]


def codes(report):
    return [found.code for found in report.findings]


@pytest.mark.parametrize("names", [NEW, OLD, ROCM])
def test_the_five_times(names, tmp_path):
    report = read_trace(write(tmp_path, trace(names=names)))
    [rank] = report.ranks
    assert rank.steps == 2 and milliseconds(rank) == pytest.approx([100, 30, 45, 40, 15])
    assert report.bottleneck == "communication" and not report.unchecked
    assert codes(report)[0] == "exposed-communication"
    assert "at most 1.67 times as fast" in report.findings[0].message
    assert "profiler itself slows" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("compute", "bottleneck", "found"),
    [([(5, 98)], "compute", []), ([(15, 30)], "cpu", ["idle-gpu", "slow-loader"])],
)
def test_other_bottlenecks_and_a_loader_that_the_gpu_hides(compute, bottleneck, found, tmp_path):
    report = read_trace(write(tmp_path, trace(compute, link=[])))
    assert (report.bottleneck, codes(report)) == (bottleneck, found)


def test_a_slow_rank_is_not_blamed_on_the_link(tmp_path):
    fast = {"compute": [(5, 45)], "link": [(45, 100)], "size": 3}
    slow = trace([(5, 97)], [(97, 100)], rank=1, size=3)
    report = read_trace(write(tmp_path, trace(rank=2, **fast), slow, trace(rank=0, **fast)))
    assert [rank.rank for rank in report.ranks] == [0, 1, 2]
    assert report.slow_rank == 1 and codes(report) == ["slow-rank"]
    assert report.bottleneck == "slow rank" and " ".join(str(report).split()).count("at most") == 1
    assert "wait for rank 1, inside their collectives, for 52.0 ms" in report.findings[0].message


def test_ranks_that_take_turns_and_a_rank_with_several_files(tmp_path):
    fast, slow = ([(5, 45)], [(45, 100)]), ([(5, 97)], [(97, 100)])
    files = [
        trace(*(slow if rank == step else fast), rank=rank, size=2, steps=[step])
        for rank in (0, 1)
        for step in (0, 1)
    ]
    report = read_trace(write(tmp_path, *files))
    assert report.slow_rank is None and codes(report) == ["uneven-ranks"]


def test_missing_ranks_are_not_checked(tmp_path):
    [entry] = read_trace(write(tmp_path, trace(rank=5, size=8))).unchecked
    assert entry.startswith("The other ranks: The job has 8 ranks")


@pytest.mark.parametrize(
    "save",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b", ", b",\r\n"),
        lambda data: data.replace(b"gemm", b"ge\xff\x01mm"),
        lambda data: json.dumps(json.loads(data)["traceEvents"]).encode(),
    ],
)
def test_other_ways_to_save_it(save, tmp_path):
    (tmp_path / "ü 1.json").write_bytes(save(json.dumps(trace()).encode()))
    (tmp_path / "._ü 1.json").write_bytes(b"\0\5\x16\7")
    [rank] = read_trace([tmp_path, str(tmp_path / "ü 1.json")]).ranks
    assert milliseconds(rank) == pytest.approx([100, 30, 45, 40, 15])


WHOLE = json.dumps(trace()).encode()
BAD = {
    "cut off, or is not JSON": [
        WHOLE[:-30],
        gzip.compress(WHOLE)[:-30] + b"\0" * 4,
        b"",
        b"\x80\2",
    ],
    "no events of torch.profiler": [b'{"lr": 0.1}', b"[1]", b"null", b'[{"ph": "X"}]'],
    "no step marks": [WHOLE.replace(b"ProfilerStep#", b"step")],
    "none of the GPU's kernels": [WHOLE.replace(b'"kernel"', b'"cuda_runtime"')],
}


@pytest.mark.parametrize(("words", "data"), [(w, data) for w, all in BAD.items() for data in all])
def test_a_file_that_cannot_be_read(words, data, tmp_path, capsys):
    (file := tmp_path / "trace.json").write_bytes(data)
    assert main(["trace", str(file)]) == 2
    assert words in (said := capsys.readouterr().err) and "trace.json" in said


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_that_is_too_large_is_not_parsed(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "LARGEST", 1000)
    (tmp_path / "trace.json").write_bytes(pack(b"?" * 1001))
    with pytest.raises(ValueError, match="was not read. Record fewer steps"):
        read_trace(tmp_path)


@pytest.mark.parametrize("other", [trace(), trace(rank=1, size=2)])
def test_two_jobs_are_not_mixed(other, tmp_path):
    with pytest.raises(ValueError, match="0.json and .*1.json .* Pass one job at a time"):
        read_trace(write(tmp_path, trace(), other))


def test_the_command_overwrites_only_its_own_report(tmp_path, capsys):
    (folder := tmp_path / "traces").mkdir()
    first, report, figure = (
        write(folder, trace()) / "0.json",
        tmp_path / "r.json",
        tmp_path / "a.png",
    )
    assert main(["trace", "--json", str(report), "--figure", str(figure), str(folder)]) == 0
    assert json.loads(report.read_text())["ranks"][0]["exposed"] == pytest.approx(0.04)
    assert figure.read_bytes().startswith(b"\x89PNG")
    assert main(["trace", "--json", str(first), str(folder)]) == 2
    assert main(["trace", "--figure", str(figure), str(folder)]) == 2
    assert json.loads(first.read_text()) == trace()
    assert main(["rehearse", "--json", str(report), "train.py"]) == 2
    assert "not a report of `rehearse`" in capsys.readouterr().err
    for mine in ('"unchecked"', '["unchecked"]', '{"unchecked": 1}'):
        report.write_text(mine)
        assert main(["trace", "--json", str(report), str(folder)]) == 2
        assert report.read_text() == mine


@pytest.mark.slow
def test_a_trace_of_gloo_ranks_from_this_pytorch(tmp_path):
    def load(x):
        time.sleep(0.2 * dist.get_rank())
        return torch.stack(x)

    def train():
        model = DDP(nn.Linear(64, 64))
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=1, warmup=1, active=9, repeat=1),
            on_trace_ready=torch.profiler.tensorboard_trace_handler(tmp_path, use_gzip=True),
        ) as profiler:
            for x in DataLoader(torch.ones(5, 64), collate_fn=load):
                model(x).sum().backward()
                profiler.step()

    launch(train)
    report = read_trace(tmp_path)
    waits, loads = report.ranks
    assert waits.steps == loads.steps == 3 and loads.loader >= 0.2 and report.slow_rank == 1
    assert waits.compute > 0 and waits.exposed > loads.exposed
    assert [entry.partition(":")[0] for entry in report.unchecked] == ["The last step", "A GPU"]
    assert "rank 0, 1" in views.steps(report).alt


@pytest.mark.slow
def test_the_lines_that_the_lesson_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(ROOT / "notebooks/electives/13_why_is_it_slow.ipynb", 4).cells
    [lines] = re.findall(r"(?s)```python\n(.*?)```", "".join(cell.source for cell in cells))

    def train():
        loader = DataLoader([(torch.ones(2), 0)] * 12)
        names = {"os": os, "torch": torch, "dist": dist, "model": DDP(nn.Linear(2, 1))}
        exec(lines.replace("...", "model(inputs).sum().backward()"), names | {"loader": loader})

    launch(train)
    ranks = read_trace("traces").ranks
    assert [(rank.rank, rank.steps) for rank in ranks] == [(0, 3), (1, 3)]
    assert all(rank.communication > 0 and rank.loader > 0 for rank in ranks)


def queued(steps, earlier=0, recorded=lambda number: True):
    """Marks of 10 ms. Each launches 60 ms of compute, then 40 of all-reduce, and does not wait."""
    events = []
    for step in range(-earlier, steps):
        starts = 100 * (step + earlier)
        spans = [("kernel", "gemm", starts, 60, 1), ("kernel", "ncclKernel", starts + 60, 40, 2)]
        if step >= 0:
            spans += [("user_annotation", f"ProfilerStep#{step}", 10 * step, 10, 0)]
            spans += [("cuda_runtime", "cudaLaunchKernel", 10 * step, 1, 1)]
            spans += [("cuda_driver", "cuLaunchKernel", 10 * step + 5, 1, 2)] * recorded(step)
        for category, name, start, length, number in spans:
            event = {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 0}
            arguments = {"correlation": 100 + 10 * step + number}
            events.append(event | {"ts": 1000 * start, "dur": 1000 * length, "args": arguments})
    return {"distributedInfo": None, "traceEvents": events}


@pytest.mark.parametrize("job", [queued(3), queued(3, earlier=2), queued(3, 0, lambda n: n != 1)])
def test_a_step_owns_the_kernels_that_it_launched(job, tmp_path):
    [rank] = read_trace(write(tmp_path, job)).ranks
    assert [step.seconds for step in rank.timeline] == pytest.approx([0.1] * 3)
    assert milliseconds(rank) == pytest.approx([100, 60, 40, 40, 0])


def test_each_step_looks_only_at_its_own_spans(tmp_path, monkeypatch):
    looked_at, stock = [], traces.inside
    monkeypatch.setattr(traces, "inside", lambda s, step: looked_at.extend(s) or stock(s, step))
    assert read_trace(write(tmp_path, queued(500))).step == pytest.approx(0.1)
    assert len(looked_at) <= 4 * 500


@pytest.mark.parametrize(
    "kernel",
    [
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(long)",
        "void two_shot_all_reduce_kernel_inplace<float, 16>(float**)",
    ],
)
def test_collectives_that_are_not_nccls(kernel, tmp_path):
    [rank] = read_trace(write(tmp_path, trace(names=NEW | {"collective": kernel}))).ranks
    assert rank.communication == pytest.approx(0.045)


def test_an_unknown_accelerator_is_not_taken_for_a_cpu(tmp_path):
    with pytest.raises(ValueError, match="accelerator that Batch Lab does not know.*mtia_ccp"):
        read_trace(write(tmp_path, trace(names=NEW | {"kernel": "mtia_ccp_events"})))
    (tmp_path / "0.json").write_text(json.dumps(trace()).replace("cuda_runtime", "xpu_runtime"))
    assert read_trace(tmp_path).unchecked[0].startswith("This accelerator: It is neither")


def test_torchtitans_folders_beside_a_report(tmp_path):
    for step in (10, 20):
        (folder := tmp_path / f"iteration_{step}").mkdir()
        write(folder, *(trace(rank=rank, size=2, steps=[step]) for rank in (0, 1)))
    for _ in range(2):
        assert main(["trace", "--json", str(tmp_path / "report.json"), str(tmp_path)]) == 0
    assert [rank.steps for rank in read_trace(tmp_path).ranks] == [2, 2]


def test_a_zst_file(tmp_path):
    zstandard = pytest.importorskip("zstandard")
    (file := tmp_path / "trace.json.zst").write_bytes(packed := zstandard.compress(WHOLE))
    assert read_trace(tmp_path).step == pytest.approx(0.1)
    file.write_bytes(packed[:-20])
    with pytest.raises(ValueError, match="cut off"):
        read_trace(tmp_path)


@pytest.mark.slow
def test_lightnings_folder(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    profiler = lightning.profilers.PyTorchProfiler(tmp_path, "run")
    quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    loader = DataLoader(torch.ones(8, 2))
    lightning.Trainer(max_epochs=1, profiler=profiler, **quiet).fit(Model(), loader, loader)
    assert len(list(tmp_path.glob("*.json"))) == 2
    report = read_trace(tmp_path)
    assert [step.number for step in report.ranks[0].timeline] == [1, 2, 3, 4]
    assert report.unchecked[0].startswith("Validation")
