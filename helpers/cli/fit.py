"""`batchlab fit`."""

import argparse
import json
import signal
import sys
from pathlib import Path

from helpers.cli._reports import check_destination, write_report

HELP = "predict whether a training script fits on a GPU, and its largest batch, with no GPU"
CANNOT_TELL = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Options after the script's name go to the script. The exit code is 0 if it fits, 1 if it "
        f"does not, and {CANNOT_TELL} if that cannot be told. This runs the script as you, and is "
        "not a sandbox."
    )
    add = parser.add_argument
    add("--gpu", required=True, help='a name, such as L4, H100 or "A100 80GB"')
    add("--devices", metavar="N", type=int, default=1, help="the job's GPUs (default 1)")
    add("--json", metavar="FILE", type=Path, help="also write the report here")
    add("--verbose", action="store_true", help="also show the script's output and traceback")
    add("-m", "--module", action="store_true", help="the script is a module, as for python -m")
    add("script", help="a Python file, as you would give it to torchrun or python")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(options: argparse.Namespace) -> int:
    if options.json:
        check_destination(options.json, "fit")
    from helpers.memory import PredictionError, predict_script

    settings = {"gpu": options.gpu, "devices": options.devices, "module": options.module}
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    try:
        result = predict_script(options.script, *options.arguments, on_progress=_show, **settings)
    except PredictionError as error:
        if options.verbose:
            print(*getattr(error, "__notes__", ()), sep="\n")
        print(f"\nCannot tell whether it fits: {error}")
        if options.json:  # An earlier "fits" must not stay there.
            unknown = dict.fromkeys(("fits", "peak_allocated", "peak_reserved", "largest_batch"))
            write_report(options.json, json.dumps(unknown | {"reason": str(error)}, indent=2))
        return CANNOT_TELL
    finally:
        signal.signal(signal.SIGTERM, before)
    print(result.output * options.verbose, result, sep="\n")
    if options.json:
        write_report(options.json, result.to_json())
    return 0 if result.fits else 1


def _show(text: str) -> None:
    """Print progress. A text that starts with a carriage return is replaced by the next one."""
    if not text.startswith("\r"):
        print(text, file=sys.stderr, flush=True)
    elif sys.stderr.isatty():
        print(f"  {text[1:]}  ", end="\r", file=sys.stderr, flush=True)
