"""`batchlab fit`."""

import argparse
import json
import sys

from helpers.cli import _shared

HELP = "predict whether a training script fits on a GPU, and its largest batch, with no GPU"
CANNOT_TELL = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", required=True, help='a name, such as L4, H100 or "A100 80GB"')
    add("--devices", metavar="N", type=int, default=1, help="the job's GPUs (default 1)")
    _shared.add_script_arguments(
        parser, f"0 if it fits, 1 if it does not, and {CANNOT_TELL} if that cannot be told"
    )


def run(options: argparse.Namespace) -> int:
    if options.json:
        _shared.check_destination(options.json, "fit")
    from helpers.memory import PredictionError, predict_script

    settings = {"gpu": options.gpu, "devices": options.devices, "module": options.module}
    try:
        with _shared.sigterm_as_ctrl_c():
            result = predict_script(
                options.script, *options.arguments, on_progress=_show, **settings
            )
    except PredictionError as error:
        if options.verbose:
            print(*getattr(error, "__notes__", ()), sep="\n")
        print(f"\nCannot tell whether it fits: {error}")
        if options.json:  # An earlier "fits" must not stay there.
            unknown = dict.fromkeys(("fits", "peak_allocated", "peak_reserved", "largest_batch"))
            _shared.write_report(
                options.json, json.dumps(unknown | {"reason": str(error)}, indent=2)
            )
        return CANNOT_TELL
    print(result.output * options.verbose, result, sep="\n")
    if options.json:
        _shared.write_report(options.json, result.to_json())
    return 0 if result.fits else 1


def _show(text: str) -> None:
    """Print progress. A text that starts with a carriage return is replaced by the next one."""
    if not text.startswith("\r"):
        print(text, file=sys.stderr, flush=True)
    elif sys.stderr.isatty():
        print(f"  {text[1:]}  ", end="\r", file=sys.stderr, flush=True)
