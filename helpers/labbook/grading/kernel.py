"""A fresh kernel in a scratch folder, whose cells cannot run for ever."""

import ast
import contextlib
import os
import queue
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

import helpers


class Lost(Exception):
    """The kernel died, or ran out of time. It cannot be used again."""


class CellError(Exception):
    """The code raised. The kernel is still good."""


class Kernel:
    def __init__(self, manager: KernelManager, client: Any) -> None:
        self._manager, self._client = manager, client

    def run(self, code: str, seconds: float, expression: str = "None") -> Any:
        """Run `code`, and return the value of `expression`, which must be a literal."""
        options = {"allow_stdin": False, "stop_on_error": False}
        request = self._client.execute(code, user_expressions={"value": expression}, **options)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            try:
                reply = self._client.get_shell_msg(timeout=0.2)
            except queue.Empty:
                if not self._manager.is_alive():
                    raise Lost("it ended the kernel") from None
                continue
            if reply["parent_header"].get("msg_id") == request:
                return _value(reply["content"])
        raise Lost(f"it was still running after {seconds:.0f} s")


def _value(content: dict[str, Any]) -> Any:
    if any(payload.get("source") == "ask_exit" for payload in content.get("payload", [])):
        raise Lost("it ended the kernel")
    outcome = content["user_expressions"]["value"] if content["status"] == "ok" else content
    if outcome["status"] != "ok":
        raise CellError(f"{outcome.get('ename')}: {outcome.get('evalue')}")
    return ast.literal_eval(outcome["data"]["text/plain"])


@contextlib.contextmanager
def fresh_kernel() -> Iterator[Kernel]:
    """Start this environment's Python, whatever kernel the notebook names."""
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    paths = [str(Path(helpers.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "MPLBACKEND": "agg"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        manager.start_kernel(cwd=scratch, env=environ, **quiet)
        client = manager.blocking_client()
        try:
            client.start_channels(stdin=False, hb=False, control=False)
            client.wait_for_ready(timeout=300)
            client.iopub_channel.stop()  # Outputs are of no interest, and may be endless.
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
