"""The `surrogates` command. Imports are lazy, so that --help and usage errors return immediately."""

import atexit
import errno
import gc
import io
import os
import re
import sys
import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TextIO

import surrogates
from surrogates.io.atomic import check_writable


class SingleLineErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _build_parser() -> ArgumentParser:
    parser = SingleLineErrorParser(prog="surrogates", description=surrogates.__doc__)
    parser.add_argument("--version", action="version", version=f"surrogates {surrogates.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, handler: Callable[[Namespace], None], required: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        # The default usage has the files last, where an option with several values would consume them.
        subparser.usage = f"%(prog)s {required} [options]"
        subparser.set_defaults(handler=handler)
        return subparser

    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    compare_parser = add_command("compare", run_compare, "runs [runs ...] --target COLUMN")
    add = compare_parser.add_argument
    add("runs", nargs="+", help="text, .xlsx or BehaviorSpace files with a row per run")
    add("--target", required=True, **columns, help="the outputs to predict")
    add_exclusive = compare_parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--inputs", **columns, help="the inputs, or a range first:last (default: inferred)")
    add_exclusive("--ignore", **columns, default=[], help="columns that are not inputs, such as outputs")
    add("--log", action=BooleanOptionalAction, help="model the logarithm (default: if it scores better)")
    add("--save", metavar="MODEL.npz", help="write the best model, fitted on all runs")
    add("--report", metavar="REPORT.html", help="write a page with the verdict, plots and method")
    add_exclusive = compare_parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--test", metavar="FILE", help="score on these runs instead of cross-validating")
    add_exclusive("--groups", metavar="COLUMN", help="keep runs with the same value here in one fold")
    add("--seed", type=int, default=0, help="for shuffling the folds (default: 0)")
    add("--jobs", type=int, default=1, help="worker processes, or -1 for one per core (default: 1)")

    predict_parser = add_command("predict", run_predict, "model runs [runs ...] --output FILE.csv")
    add = predict_parser.add_argument
    add("model", help="a file written by compare --save")
    add("runs", nargs="+", help="files with a column for each of the model's inputs")
    add("--output", required=True, metavar="FILE.csv", help="where to write the rows and their predictions")
    add("--level", type=float, default=0.95, help="of the prediction interval (default: 0.95)")

    sensitivity_parser = add_command("sensitivity", run_sensitivity, "model")
    add = sensitivity_parser.add_argument
    add("--target", **columns, help="the outputs to analyze (default: all)")
    add("--output", metavar="FILE.csv", help="write the Sobol indices")

    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    calibrate_parser = add_command("calibrate", run_calibrate, "model --observed NAME=VALUE")
    calibrate_parser.set_defaults(steps=None, text=[])
    add = calibrate_parser.add_argument
    add("--observed", required=True, **pairs, metavar="NAME=VALUE", help="the observed outputs, or one file")
    add("--observation-error", **pairs, metavar="[NAME=]SD", help="the measurements' sd (default: 0)")
    add("--discrepancy", **pairs, metavar="[NAME=]SD", help="the sd of simulator minus reality (default: 0)")
    add("--likelihood", choices=["normal", "poisson", "negative_binomial"], help="default: normal")
    add("--dispersion", type=float, help="of the negative binomial likelihood (default: estimated)")
    add("--output", metavar="FILE.csv", help="write draws of the inputs from the posterior")

    bounds_help = "such as a=0:1 b=0.1:10:log c=1:50:integer d=tax,none e=20 (default: the training ranges)"
    for subparser in (sensitivity_parser, calibrate_parser):
        add = subparser.add_argument
        add("model", help="a file written by compare --save")
        add("--bounds", **pairs, metavar="NAME=LOW:HIGH", help=bounds_help)
        add("--report", metavar="REPORT.html", help="write a page with the results, plots and method")
        add("--seed", type=int, default=0, help="for the sampling (default: 0)")

    for subparser in (compare_parser, predict_parser, calibrate_parser):
        add = subparser.add_argument_group("reading the files").add_argument
        if subparser is not calibrate_parser:
            add(
                "--steps",
                nargs="+",
                metavar="N",
                help="steps instead of each run's last, or 'all' for curves",
            )
            add("--text", **columns, default=[], help="columns of categories that look like numbers")
        add("--decimal", choices=[".", ","], metavar="MARK", help=". or , where a file is ambiguous")
        add("--encoding", help="such as cp1251 (default: Unicode, or else Western European)")

    add = add_command("notebooks", run_notebooks, "directory").add_argument
    add("directory", help="the destination; existing files are not overwritten")
    add("--solutions", action="store_true", help="copy the solutions to the exercises too")
    return parser


def _check_paths(inputs: Sequence[str | None], outputs: Sequence[str | None]) -> None:
    """Fail early unless all `inputs` exist, and `outputs` are writable and distinct from all other paths."""
    used = [Path(name).expanduser().resolve(strict=True) for name in filter(None, inputs)]
    for name in filter(None, outputs):
        path = check_writable(name)
        if path in used or (path.exists() and any(other.exists() and other.samefile(path) for other in used)):
            raise ValueError(f"Will not write {name}: this command already reads or writes that file.")
        used.append(path)


def _read_files(
    paths: list[str], args: Namespace, text: Sequence[str] = (), parsed_columns: Sequence[str] = ()
) -> Any:
    from surrogates.io.reader.table import ReadOptions, read_table

    steps = args.steps
    if steps and all(map(str.isdecimal, steps)):
        steps = list(map(int, steps))
    elif steps:
        steps = " ".join(steps)
        parsed_columns = ()
    options = ReadOptions(steps, [*args.text, *text], args.decimal, args.encoding, parsed_columns)
    return read_table(paths, options)


def _locate_error(error: ValueError, paths: list[str], table: Any, input_hint: str = "") -> ValueError:
    """Replace a row index of X or y in the message with a file and line number, and suggest a fix."""
    match = re.search(r"\b([Xy]) has (.*) at row (\d+)", str(error))
    if not match:
        return error
    array_name, value, row_index = match.groups()
    file_index, line = table.index[int(row_index)]
    location = f"{paths[file_index]} has {value.replace('NaN (a missing value)', 'no value')} on line {line}"
    message = str(error).replace(match[0], location).replace(" (rows count from 0)", "")
    return ValueError(f"{message} Correct or delete the line{input_hint if array_name == 'X' else ''}.")


def run_compare(args: Namespace) -> None:
    """Select the best surrogate for a table of runs, and estimate its error."""
    _check_paths([*args.runs, args.test], [args.save, args.report])
    from surrogates.io.columns import expand_columns, find_columns
    from surrogates.preprocessing.curve_columns import find_curves

    with warnings.catch_warnings(action="ignore"):  # the result repeats the reader's notes
        runs = _read_files(args.runs, args)
    target = find_columns(args.target, dict.fromkeys([*runs, *find_curves(runs)]))
    selected, implicit = expand_columns([*(args.inputs or []), *args.ignore], runs)
    conflicts = set(target) & set(selected) - set(implicit)
    if conflicts:
        raise ValueError(f"{min(conflicts)!r} is a target, so it cannot be in --inputs or --ignore.")
    test = _read_files([args.test], args) if args.test else None
    try:
        result = surrogates.compare(
            runs.reset_index(drop=True), target if len(target) > 1 else target[0], inputs=args.inputs,
            ignore=args.ignore, log=args.log, test=test, groups=args.groups, seed=args.seed, n_jobs=args.jobs,
        )  # fmt: skip
    except ValueError as error:
        is_in_test = str(error).startswith("In the test set")
        paths = [args.test] if is_in_test else args.runs
        table = test if is_in_test else runs
        raise _locate_error(error, paths, table, ", or leave the column out with --ignore") from None
    _print(result, end="\n\n" if args.save or args.report else "\n")
    if args.save:
        surrogates.save(result.best, args.save)
        _print(f"Wrote the model to {args.save}.")
    if args.report:
        result.report(args.report)
        _print(f"Wrote the report to {args.report}.")


def run_predict(args: Namespace) -> None:
    """Predict the outputs for new inputs, with prediction intervals."""
    _check_paths([args.model, *args.runs], [args.output])
    from surrogates.io.writing import write_csv
    from surrogates.study.predictions import OUTSIDE_COLUMN, build_prediction_table

    model = surrogates.load(args.model)
    rows = _read_files(args.runs, args, list(model.inputs_.categories), parsed_columns=model.inputs_.names)
    try:
        table = build_prediction_table(model, rows.reset_index(drop=True), args.level)
    except ValueError as error:
        raise _locate_error(error, args.runs, rows) from None
    write_csv(table, args.output)
    _print(f"Wrote {len(table):,} predictions to {args.output}.")
    for member in getattr(model, "models_", {"every output": model}).values():
        for name in getattr(member, "log_outputs_", []):
            _print(f"{name} is modeled on its logarithm, so its prediction is the median run.")
    outside_count = table[OUTSIDE_COLUMN].sum()
    if outside_count:
        _print(f"Rows outside the training region, marked in the column {OUTSIDE_COLUMN}: {outside_count:,}.")


def run_sensitivity(args: Namespace) -> None:
    """Rank the inputs of a saved model by their Sobol indices."""
    _check_paths([args.model], [args.output, args.report])
    from surrogates.study.command_options import parse_bounds, select_outputs

    model = select_outputs(surrogates.load(args.model), args.target)
    bounds = parse_bounds(args.bounds, model)
    result = _run_study(surrogates.sensitivity, model, bounds=bounds, seed=args.seed)
    _write_results(result, result.table.reset_index(), "the indices", args)


def run_calibrate(args: Namespace) -> None:
    """Estimate the inputs of a saved model from observed outputs."""
    is_file = len(args.observed) == 1 and Path(args.observed[0]).expanduser().is_file()
    if not is_file and "=" not in args.observed[0]:
        raise ValueError(
            f"--observed takes NAME=VALUE or one existing file, not {' '.join(args.observed)!r}."
        )
    _check_paths([args.model, args.observed[0] if is_file else None], [args.output, args.report])
    import pandas as pd

    from surrogates.io.observations import parse_observations
    from surrogates.study.command_options import parse_bounds, parse_sds, parse_values, select_outputs

    if is_file:
        table = _read_files(args.observed, args)
    else:
        table = pd.DataFrame([parse_values(args.observed, "--observed")])
    model = surrogates.load(args.model)
    observed = parse_observations(table, model.output_names_)
    model = select_outputs(model, list(observed))
    options = {
        name: vars(args)[name] for name in ("likelihood", "dispersion") if vars(args)[name] is not None
    }
    result = _run_study(
        surrogates.calibrate,
        model,
        observed=observed,
        discrepancy=parse_sds(args.discrepancy, "--discrepancy", list(observed)),
        observation_error=parse_sds(args.observation_error, "--observation-error", list(observed)),
        bounds=parse_bounds(args.bounds, model),
        seed=args.seed,
        **options,
    )
    _write_results(result, result.posterior, f"{len(result.posterior):,} posterior draws", args)


def _run_study(function: Callable, model: Any, **options: Any) -> Any:
    """Print the result, and those warnings that it does not repeat."""
    with warnings.catch_warnings(record=True) as caught:
        result = function(model, **options)
    text = str(result)
    for warning in caught:
        if str(warning.message) not in text:
            _print_message("note", warning.message)
    _print(text)
    return result


def _write_results(result: Any, table: Any, description: str, args: Namespace) -> None:
    from surrogates.io.writing import write_csv

    if args.output:
        write_csv(table, args.output)
        _print(f"Wrote {description} to {args.output}.")
    if args.report:
        result.report(args.report)
        _print(f"Wrote the report to {args.report}.")


def run_notebooks(args: Namespace) -> None:
    """Copy the course of notebooks to a directory."""
    from surrogates.io.course import copy_notebooks

    written, modified = copy_notebooks(args.directory, args.solutions)
    _print(f"Copied {len(written)} files to {args.directory}.")
    for path in modified:
        _print(f"Kept your version of {path}.")
    _print(f'Next: run jupyter lab "{args.directory}" and open 01-first-surrogate.ipynb.')
    if find_spec("jupyterlab") is None:
        _print('It needs JupyterLab, which comes with the extra "notebooks" of this package.')


def _print(text: object, end: str = "\n", file: TextIO | None = None) -> None:
    """If a reader such as `head` has closed the pipe, discard the text and go on to write the files."""
    try:
        print(text, end=end, file=file, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows raises the latter
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


def _print_message(level: str, message: object) -> None:
    text = re.sub(r"the option `(\w+)`", r"--\1", " ".join(str(message).split()))
    _print(f"surrogates: {level}: {text}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    if argv is None:  # the imports create millions of objects, which frequent collections would scan
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape characters that the console cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("note", message)
            warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # from inside GPyTorch
            args.handler(args)
    except KeyboardInterrupt:
        _print_message("stopped", "no file was left half written.")
        return 130
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.filename:
            _print_message("error", f"{error.strerror}: {error.filename}")
        else:
            _print_message("error", error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
