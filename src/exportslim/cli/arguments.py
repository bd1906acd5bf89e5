"""The command's options."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exportslim import __version__

_TARGETS = "a preset; an unknown name lists them all"
_SCHEMES = ("auto", "dynamic_int8", "static_int8", "weight_int8", "int4", "weight_float16")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args(argv)
    has_budget = getattr(options, "max_error", None) is not None or getattr(options, "prefer", None)
    if has_budget and not options.quantize:
        parser.error("--max-error and --prefer need --quantize, since nothing else changes precision")
    return options


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="exportslim",
        description="Makes torch.export and ExecuTorch programs faster, with the same results.",
        epilog="Loading a .pt2 can run code in it. Use files that you trust.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    export = _command(commands, "export", "turn a Hugging Face checkpoint into a folder for an app")
    _add_checkpoint(export)
    _add_lowering(export, f"{_TARGETS} (default: xnnpack)")
    _add_comparison(export, "as a share of an output's largest value (default: 0.001)")
    _add_quantization(
        export, "KL divergence of a language model, or else relative L2 error (default: 0.02 for auto)"
    )
    _add_top(export)

    optimize = _command(commands, "optimize", "write a faster .pt2 or .pte, after verifying it")
    optimize.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="a .pt2 or a .pte")
    _add_model(optimize, f"{_TARGETS} (default: xnnpack, or generic for a float .pt2)")
    _add_verification(optimize)
    _add_quantization(optimize, "relative L2 error in an output (default: 0.02)")
    _add_top(optimize)

    inspect = _command(commands, "inspect", "show where the work is, what would change and what would not")
    _add_model(inspect, f"{_TARGETS} (default: xnnpack)")
    _add_top(inspect)

    bench = _command(commands, "bench", "time stock lowering against exportslim's on this machine")
    _add_model(bench, "a preset that runs on this machine (default: xnnpack)")
    _add_verification(bench)
    _add_timing(bench)

    demo = _command(commands, "demo", "speed up a built-in vision transformer, with no download")
    demo.add_argument(
        "--layers", type=positive, default=12, metavar="N", help="the model's depth (default: 12)"
    )
    demo.set_defaults(target=None, disable=[], max_constant_growth=None, dump_dir=None, kernels=None)
    demo.set_defaults(verify=True, tolerance=None)
    _add_timing(demo)
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _bytes(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of bytes, such as 1000000")
    return int(text)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 1e-4")


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    parser.set_defaults(model=None, output=None, inputs=None)
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="write the full report, as .json or .html"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show each stage and pass with its time, and tracebacks"
    )
    return parser


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="CHECKPOINT", help="a name on the hub, or a folder")
    parser.add_argument(
        "-o",
        "--output",
        dest="folder",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="a new or empty folder, or an earlier export",
    )
    parser.add_argument(
        "--task", metavar="TASK", help="an unknown name lists them all (default: the checkpoint's)"
    )
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="the most tokens in a text (default: the model's, up to 2048 for text generation)",
    )
    parser.add_argument(
        "--chunk", type=positive, metavar="N", help="the most tokens of a prompt in one call (default: 128)"
    )
    parser.add_argument(
        "--image-size",
        type=positive,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="of the pixels (default: what the preprocessor makes of a square)",
    )
    parser.add_argument(
        "--inputs",
        dest="samples",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="files or folders of your own texts, images or sound, to calibrate and verify on",
    )
    parser.add_argument("--revision", metavar="NAME", help="a branch, a tag or a commit on the hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the checkpoint's own code run")


def _add_model(parser: argparse.ArgumentParser, targets: str) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.pt2", help="a file from torch.export.save")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import a module, or a .py file, that registers operators or types; may be repeated",
    )
    _add_lowering(parser, targets)


def _add_lowering(parser: argparse.ArgumentParser, targets: str) -> None:
    parser.add_argument("--target", metavar="T", help=targets)
    parser.add_argument(
        "--disable",
        action="append",
        default=[],
        metavar="PASS",
        help="switch a pass or a stage off; may be repeated",
    )
    parser.add_argument(
        "--kernels",
        action="append",
        metavar="LIST",
        help="the operators of your build of the runtime, by name or in a file such as "
        "selected_operators.yaml; may be repeated (default: default, the installed runtime's)",
    )
    parser.add_argument(
        "--max-constant-growth",
        type=_bytes,
        metavar="BYTES",
        help="how much folding may add to the constants (default: 768 KiB plus 4%% of the weights)",
    )
    parser.add_argument(
        "--dump-dir", type=Path, metavar="DIR", help="write the graph there after each stage and pass"
    )


def _add_quantization(parser: argparse.ArgumentParser, error: str) -> None:
    parser.add_argument(
        "--quantize",
        nargs="?",
        const="auto",
        choices=_SCHEMES,
        metavar="SCHEME",
        help=f"change precision: {', '.join(_SCHEMES)}; auto chooses for each layer",
    )
    parser.add_argument(
        "--max-error",
        type=_tolerance,
        metavar="X",
        help=f"the most that quantization may cost, as the {error}",
    )
    parser.add_argument(
        "--prefer", choices=("speed", "size"), help="what quantization aims for (default: speed)"
    )


def _add_verification(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="CALLS",
        help="real calls in order: a .npz, .npy, .safetensors or .pt, or a folder (default: the example)",
    )
    _add_comparison(parser, "relative to each element (default: what rounding does to the model)")


def _add_comparison(parser: argparse.ArgumentParser, tolerance: str) -> None:
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="do not compare results")
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="X",
        help=f"the largest error to accept, {tolerance}",
    )


def _add_timing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, default=1, metavar="N", help="the runtime's threads (default: 1)"
    )
    parser.add_argument(
        "--rounds", type=positive, default=21, metavar="N", help="rounds of timing (default: 21)"
    )
    parser.add_argument("--profile", action="store_true", help="show time by operator, from ETDump")
    _add_top(parser)


def _add_top(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--top", type=positive, default=10, metavar="N", help="rows in each table (default: 10)"
    )
