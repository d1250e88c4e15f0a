"""Compare predictions with runs on real GPUs: `python benchmarks/accuracy.py`."""

import os
import statistics
import sys
from pathlib import Path

import torch
from gpu_runs import MiB, read_runs
from report import Report

sys.path.append(str(Path(__file__).parents[1]))  # For the models that the GPU tests measure.
from tests.memory.architectures import MEASURED_ON_H100, predicted  # noqa: E402


def percent_off(estimate: float, measured: float) -> float:
    return 100 * (estimate / measured - 1)


def published_runs(report: Report) -> None:
    ours: dict[str, list[float]] = {"text": [], "image": []}
    xmem: dict[str, list[float]] = {"text": [], "image": []}
    missed = false_alarms = 0
    for run in read_runs():
        prediction, kind = run.predict(), "text" if run.is_text else "image"
        reserved = prediction.peak_reserved / MiB
        line = f"{run.row['id']:28} {run.row['measured_mib']:>6} MiB, predicted {reserved:6.0f}"
        if run.measured is None:
            missed += bool(prediction.fits)
        else:
            false_alarms += not prediction.fits
            error = percent_off(reserved, run.measured)
            ours[kind].append(abs(error))
            xmem[kind].append(abs(percent_off(int(run.row["xmem_mib"]), run.measured)))
            line += f" ({error:+.1f}%)"
        print(line if prediction.fits else f"{line}, does not fit", flush=True)

    for kind, errors in ours.items():
        what = f"{kind} models, median error in % (xMem: {statistics.median(xmem[kind]):.1f})"
        report.target(what, statistics.median(errors), at_most=2)
    errors = ours["text"] + ours["image"]
    far_off = 100 * sum(error > 10 for error in errors) / len(errors)
    report.target(f"runs more than 10% off, in % (worst: {max(errors):.1f}%)", far_off, at_most=10)
    report.target("out-of-memory runs that were missed", missed, at_most=0)
    report.target("false alarms", false_alarms, at_most=1)


def h100_figures(report: Report) -> None:
    far_off = 0
    for name, peaks in MEASURED_ON_H100.items():
        for amp, measured in zip((None, torch.float16), peaks, strict=True):
            peak = predicted(name, amp, "H100").peak_allocated / MiB
            error = percent_off(peak, measured)
            far_off += abs(error) > 2
            label = f"{name}, {'AMP' if amp else 'fp32'}"
            print(f"{label:28} {measured:6} MiB, predicted {peak:6.0f} ({error:+.1f}%)")
    report.target("H100 figures more than 2% off, of 14", far_off, at_most=1)


if __name__ == "__main__":
    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"  # The runs were made before PyTorch 2.16.
    results = Report()
    published_runs(results)
    h100_figures(results)
    sys.exit(results.exit_code)
