"""`launch` in a real ipykernel: every row of the notebook cases, and the ways a kernel ends."""

import os
import re
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from .support import eventually, has_ended, is_warm, leftovers

pytestmark = pytest.mark.slow

SET_UP = """
import pathlib, time, torch, torch.distributed as dist
from helpers import launch, progress

def total():
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return value.item()

def stall():
    dist.barrier()
    if dist.get_rank() == 0:
        print("waiting") or dist.recv(torch.ones(1), 1)
    time.sleep(600)
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def messages(self, request):
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message["content"]

    def text(self, messages):
        return "".join(
            m.get("text") or (f"{m['ename']}: {m['evalue']}" if "ename" in m else "")
            for m in messages
        )

    def run(self, code):
        return self.text(self.messages(self.client.execute(code)))

    def stall(self):
        """Start a launch that never ends. That its print arrives shows that rank 0 is live."""
        messages = self.messages(self.client.execute("launch(stall)"))
        assert next(m["text"] for m in messages if "text" in m) == "[rank 0] waiting\n"
        return messages


@contextmanager
def open_notebook(folder):
    environ = os.environ | dict.fromkeys(["TMPDIR", "TEMP"], str(folder))
    manager, client = start_new_kernel(startup_timeout=300, env=environ)
    try:
        notebook = Notebook(manager, client)
        assert notebook.run(SET_UP) == ""
        notebook.process = psutil.Process(int(notebook.run("import os; print(os.getpid())")))
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


@pytest.fixture
def notebook(tmp_path):
    with open_notebook(tmp_path) as opened:
        yield opened


def test_cells(notebook):
    notebook.run("torch.cuda.is_available(); x = torch.randn(1500, 1500); x @ x")
    after_a_matmul = "print(launch(lambda: (x @ x).shape[0] + total(), world_size=1, timeout=60))"
    assert notebook.run(after_a_matmul) == "[1501]\n"

    notebook.run("class Data:\n    __len__ = lambda _: 2\n    __getitem__ = lambda _, i: 5 * i")
    load = "lambda: [int(x) for x in torch.utils.data.DataLoader(Data(), num_workers=1)]"
    assert notebook.run(f"print(launch({load}))") == "[[0, 5], [0, 5]]\n"

    notebook.run("def divide():\n    return 1 / dist.get_rank()")
    error = notebook.run("launch(divide)")
    assert error.startswith(
        "WorkerError: rank 0 failed in divide, line 2: return 1 / dist.get_rank"
    )
    assert "Cell, line 2, in divide" in error and "ipykernel_" not in error

    notebook.run("import logging, matplotlib.pyplot as plt; logging.basicConfig(level=20)")
    assert notebook.run("launch(logging.info, 'hi', world_size=1);") == "[rank 0] INFO:root:hi\n"
    notebook.run("def draw():\n    plt.plot([1, 2])\n    plt.show()\n    display(torch.ones(1))")
    messages = list(notebook.messages(notebook.client.execute("launch(draw);")))
    assert sum("image/png" in message.get("data", {}) for message in messages) == 2
    assert "[rank 1] tensor([1.])" in notebook.text(messages)

    code = "for _ in progress([1]): launch(lambda: [time.sleep(0.3) for _ in progress(range(2))])"
    messages = list(notebook.messages(notebook.client.execute(code)))
    shown = [message for message in messages if "data" in message]
    texts = [message["data"]["text/plain"] for message in shown]
    assert len({message["transient"]["display_id"] for message in shown}) == 1
    assert texts[0] == texts[-1] == "" and any(re.search("0/1.*\n.*1/2", text) for text in texts)


def test_an_interrupt_and_a_restart(method, notebook, tmp_path):
    messages = notebook.stall()
    ranks = leftovers(notebook.process) | set(filter(is_warm, notebook.process.children()))
    notebook.manager.interrupt_kernel()
    text = notebook.text(messages)
    assert re.search("KeyboardInterrupt: .*\n  rank 0: in stall.*recv.*\n  rank 1: in stall", text)
    assert len(ranks) >= 2 and all(map(has_ended, ranks))
    assert not list(tmp_path.glob("batchlab-*"))
    assert notebook.run("print(launch(total))") == "[3, 3]\n"

    notebook.stall()
    assert_nothing_outlives(notebook.manager.restart_kernel, notebook, tmp_path)


def test_nothing_outlives_a_killed_kernel(method, notebook, tmp_path):
    """One rank can no longer run Python, one sleeps, and on the spawned path one is idle."""
    code = f"""
def hold_the_gil():
    import re
    if dist.get_rank() == 0:
        open({str(tmp_path / "started")!r}, "w").close()
        re.match("(a+)+b", "a" * 80)  # One call in C, which would take years.
    time.sleep(600)
assert launch(total, world_size=3) == [6] * 3
launch(hold_the_gil)"""
    notebook.client.execute(code)
    eventually((tmp_path / "started").exists, seconds=300)
    assert sum(map(is_warm, notebook.process.children())) == (3 if method == "spawn" else 0)
    assert_nothing_outlives(notebook.process.kill, notebook, tmp_path)


def assert_nothing_outlives(end_the_kernel, notebook, folder):
    family = notebook.process.children(recursive=True)
    assert len(family) >= 3 and list(folder.glob("batchlab-*"))
    end_the_kernel()
    eventually(lambda: all(map(has_ended, family)))
    assert not list(folder.glob("batchlab-*"))


def test_several_notebooks_at_once(tmp_path):
    with ExitStack() as stack:
        notebooks = [stack.enter_context(open_notebook(tmp_path)) for _ in range(3)]
        code = "print([launch(total) for _ in range(3)])"
        requests = [notebook.client.execute(code) for notebook in notebooks]
        for notebook, request in zip(notebooks, requests, strict=True):
            assert notebook.text(notebook.messages(request)) == "[[3, 3], [3, 3], [3, 3]]\n"
