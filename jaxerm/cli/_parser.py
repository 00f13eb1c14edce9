"""The arguments of the commands. Nothing here may import JAX."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jaxerm

MARGIN_LOSSES = (
    "logistic, hinge, squared_hinge, quadratic, exponential, modified_huber, smoothed_hinge:GAMMA"
)
REGRESSION_LOSSES = (
    "square, absolute, huber:DELTA, pinball:TAU, epsilon_insensitive:EPSILON, poisson, gamma, "
    "tweedie:POWER, negative_binomial:SIZE, binomial"
)
READING = (
    *("target", "positive", "drop", "categorical", "missing", "header", "row_names"),
    *("skip", "delimiter", "decimal", "encoding", "sheet", "zero_based", "sparse", "limit"),
)
"""The options that go to `jaxerm.io.read` under the same name."""

_DATA = "a CSV, Parquet, Excel, ARFF, LIBSVM or NPZ file, compressed or not"


def _number(kind: type, holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, but is {text!r}")

    return convert


def _whole(least: int) -> Callable[[str], int]:
    return _number(int, lambda n: least <= n < 2**31, f"a whole number from {least} to 2^31 - 1")


def _sizes(text: str) -> list[int]:
    return [_whole(1)(size) for size in text.split(",")]


def _delimiter(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)


_POSITIVE = _number(float, lambda x: 0 < x < math.inf, "a positive number")
_FRACTION = _number(float, lambda x: 0 < x < 1, "between 0 and 1")


def build_parser() -> argparse.ArgumentParser:
    """Describe the commands."""
    parser = argparse.ArgumentParser(
        prog="jaxerm",
        description="Certified empirical risk minimisation on your data.",
        epilog="`jaxerm COMMAND --help` lists the options of a command.",
    )
    parser.add_argument("--version", action="version", version=f"jaxerm {jaxerm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_own, summary in [
        ("study", _add_study, "measure the excess risk beside its bounds and its prediction"),
        ("sweep", _add_sweep, "cross-validate a regularisation path and give the coefficients"),
        ("certify", _add_certify, "train a classifier and bound its error in three ways"),
    ]:
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        add_own(command.add_argument)
        _add_common(command, name)
        reading = command.add_argument_group("reading DATA").add_argument
        _add_columns(reading)
        _add_reading(reading)
        _add_hosts(command.add_argument_group("many hosts").add_argument)
    summary = "apply a stored sweep or certify run to new rows"
    _add_predict(
        commands.add_parser("predict", help=summary, description=f"{summary.capitalize()}.")
    )
    return parser


def _add_study(add: Callable[..., Any]) -> None:
    add("data", nargs="?", metavar="DATA", help=f"{_DATA} (default: the breast-cancer set)")
    add(
        "--sizes",
        type=_sizes,
        nargs="+",
        metavar="N",
        help="sample sizes (default: 16, 32, ... 1024, or fewer for large and wide data)",
    )
    add("--replicates", type=_whole(2), default=256, metavar="K", help="samples a size (256)")
    add("--radius", type=_POSITIVE, default=4.0, metavar="D", help="of the ball (4)")
    add("--lam", type=_POSITIVE, default=0.02, help="the penalty's strength (0.02)")
    add("--raw", action="store_true", help="leave the data unscaled, with no constant feature")


def _add_sweep(add: Callable[..., Any]) -> None:
    add("data", metavar="DATA", help=_DATA)
    add(
        "--penalty",
        choices=["l2", "l1", "elastic_net", "group"],
        default="l2",
        help="group keeps or drops all values of a text column together (default: l2)",
    )
    add("--exposure", metavar="COLUMN", help="what the mean is proportional to, for a log link")
    add("--groups", metavar="COLUMN", help="rows that share a value here are held out together")
    add("--folds", type=_whole(2), default=5, metavar="K", help="(default: 5)")
    add("--count", type=_whole(2), default=48, metavar="K", help="strengths on the path (48)")
    add(
        "--range",
        type=_POSITIVE,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="the ends of the path, on standardised columns (default: from the data)",
    )
    add("--test", metavar="FILE", help="rows to score the chosen fit on, read together with DATA")


def _add_certify(add: Callable[..., Any]) -> None:
    add("data", metavar="DATA", help=_DATA)
    add("--delta", type=_FRACTION, default=0.05, help="chance that a certificate fails (0.05)")
    add("--lam", type=_POSITIVE, help="penalty strength (default: cross-validated)")
    add(
        "--prior-share",
        type=_FRACTION,
        default=0.4,
        metavar="SHARE",
        help="of the training rows, for the scaling and the PAC-Bayes prior (0.4)",
    )
    add("--holdout", type=_FRACTION, metavar="SHARE", help="of the rows, kept from training (0.25)")
    add("--test", metavar="FILE", help="hold out these rows instead, read together with DATA")
    add(
        "--independent-rows",
        action="store_true",
        help="vouch that equal rows are separate draws, not copies (default: count them once)",
    )


def _add_predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("run", metavar="RUN", help="the run's folder, or its results.json")
    add("data", metavar="DATA", help="new rows in the same format, with or without labels")
    add("--out", metavar="FILE", required=True, help="the CSV file to write")
    add("--overwrite", action="store_true", help="replace FILE if it exists, unless it is an input")
    add("--keep", action="extend", nargs="+", default=[], metavar="COLUMN", help="columns to copy")
    _add_reading(command.add_argument_group("reading DATA").add_argument)
    alone = dict.fromkeys(["coordinator", "processes", "process_id", "distributed", "memory"])
    command.set_defaults(**alone, dtype=None, no_cache=True)


def _add_common(command: argparse.ArgumentParser, name: str) -> None:
    add = command.add_argument
    default = {"study": "absolute", "sweep": "square"}.get(name)
    regression = (
        f"; for many classes, softmax; for numbers, {REGRESSION_LOSSES} (default: {default})"
        if default
        else ""
    )
    add("--loss", metavar="NAME", help=f"{MARGIN_LOSSES} (default: logistic){regression}")
    add("--out", metavar="DIR", help="(default: a folder in results/ named after the settings)")
    add("--overwrite", action="store_true", help="discard the run that is in DIR, and start anew")
    add("--seed", type=_whole(0), default=0, help="(default: 0)")
    add("--dtype", choices=["float64", "float32"], help="(default: float64, or float32 on a TPU)")
    add("--memory", type=_POSITIVE, metavar="BYTES", help="working budget on each device")
    add("--no-cache", action="store_true", help="neither load nor store compiled programs")


def _add_columns(add: Callable[..., Any]) -> None:
    either = argparse.BooleanOptionalAction
    add("--target", metavar="COLUMN", help="the label's name, or number from 1 (default: the last)")
    add("--positive", action="append", metavar="CLASS", help="the class that is +1; may repeat")
    add("--drop", action="extend", nargs="+", metavar="COLUMN", help="columns to leave out")
    add("--categorical", action="extend", nargs="+", metavar="COLUMN", help="one-hot as written")
    add("--row-names", action=either, help="whether the first column names the rows")
    add("--sparse", action=either, help="store only the nonzeros (default: if they are few)")


def _add_reading(add: Callable[..., Any]) -> None:
    either = argparse.BooleanOptionalAction
    add("--missing", choices=["error", "drop"], help="for rows that lack a value (default: error)")
    add("--header", action=either, help="whether the first row names the columns")
    add("--skip", type=_whole(0), metavar="N", help="lines to pass over at the top")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="a character, or `tab` or `space`")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--encoding", metavar="NAME", help="the text encoding, if not Unicode or Windows-1252")
    add("--sheet", metavar="NAME", help="the sheet of a workbook, or its number from 1")
    add("--zero-based", action=either, help="whether LIBSVM indices start at 0")
    add("--limit", type=_POSITIVE, metavar="BYTES", help="on the data's size (default: 2 GiB)")


def _add_hosts(add: Callable[..., Any]) -> None:
    add("--distributed", action="store_true", help="join the other tasks of a Slurm job or TPU pod")
    add("--coordinator", metavar="HOST:PORT", help="or: the address at which process 0 listens,")
    add("--processes", type=_whole(1), metavar="N", help="the number of processes,")
    add("--process-id", type=_whole(0), metavar="I", help="and this one's index, from 0")
