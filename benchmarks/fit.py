"""Time `batchlab fit`, and predict the published runs from scripts: `python benchmarks/fit.py`."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_runs import MiB, Run, read_runs
from report import Report, seconds

from helpers.memory.gpus import find_gpu
from helpers.memory.prediction import evaluate
from helpers.memory.scripts.process import Job, ScriptProcess, Variant

HERE = Path(__file__).parent.resolve()
AS_A_SCRIPT = """
import sys, torch
sys.path.append({here!r})
from gpu_runs import Run

run = Run({row!r})
batch = run.batch()
if not run.is_text:
    batch = torch.zeros(batch[0].shape), batch[1]
run.loop(run.model().to_empty(device="cuda"), torch.utils.data.DataLoader([batch] * 4, None))
"""


def lora_8b(report: Report) -> None:
    """Run it first, so that the largest child so far is one of its processes."""
    script = str(HERE / "data/scripts/lora_8b.py")
    command = [sys.executable, "-m", "helpers.cli", "fit", "--gpu", "L4", script]
    taken = seconds(lambda: subprocess.run(command, check=True))
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    report.target("LoRA on an 8B Llama, with its largest batch: seconds", taken, at_most=60)
    print(f"That was {used.ru_utime + used.ru_stime:.0f} CPU seconds.")
    report.target("GiB, in its largest process", used.ru_maxrss / 2**20, at_most=2)


def reserved_as_a_script(run: Run, folder: str) -> int:
    """Trace only the run's own batch, without the search for the largest."""
    script, gpu = Path(folder, "train.py"), find_gpu(run.row["gpu"])
    assert gpu
    script.write_text(AS_A_SCRIPT.format(here=str(HERE), row=run.row))
    with ScriptProcess(Job([str(script)], gpu, devices=1), lambda _: None) as process:
        prediction = evaluate(process.trace(Variant()).trace, gpu)
    return prediction.peak_reserved if prediction.fits else 0


def published_runs(report: Report) -> None:
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"  # The runs were made before PyTorch 2.16.
    errors: dict[str, list[float]] = {"text": [], "image": []}
    wrong_verdicts = 0
    with tempfile.TemporaryDirectory() as folder:
        for run in read_runs():
            reserved = reserved_as_a_script(run, folder) / MiB
            print(
                f"{run.row['id']:28} {run.row['measured_mib']:>6} MiB, {reserved:6.0f}", flush=True
            )
            wrong_verdicts += bool(reserved) != bool(run.measured)
            if reserved and run.measured:
                errors["text" if run.is_text else "image"].append(abs(reserved / run.measured - 1))
    for kind, found in errors.items():
        report.target(
            f"{kind} models, median error in %", 100 * statistics.median(found), at_most=2
        )
    report.target("wrong verdicts", wrong_verdicts, at_most=1)


if __name__ == "__main__":
    results = Report()
    lora_8b(results)
    published_runs(results)
    sys.exit(results.exit_code)
