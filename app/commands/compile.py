"""`microkiln compile`: one job, in this process."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from app.commands.inputs import add_config, read_file, resolve_config
from app.commands.outputs import clear_folder, write_folder
from app.progress import Progress
from app.summary import print_summary
from app.terminal import say
from compiler.errors import MicrokilnError, RequirementError
from compiler.pipeline import Result, compile_model
from compiler.target.settings import KEYS
from worker.artifacts import MODEL, REPORT


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a quantised .tflite file")
    parser.add_argument(
        "-o", "--output", type=Path, default="output", metavar="DIR", help="folder for the artifacts (default output)"
    )
    parser.add_argument("--samples", type=Path, metavar="FILE", help="a .npz file of your own inputs, to verify with")
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON, a failure too")
    add_config(parser, tuple(KEYS))


def run(options: Namespace) -> int:
    try:
        result, failure = _compile_into_folder(options)
    except MicrokilnError as error:
        if options.json:
            _print_json(options.output, Result({}, {}, ()), error)
        raise
    if options.json:
        _print_json(options.output, result, failure)
    else:
        written = "the reports" if failure else f"{options.output / MODEL} and its reports"
        print_summary(result.summary, result.warnings, f"Wrote {written}: open {options.output / REPORT}")
    if failure:
        raise failure
    return 0


def _compile_into_folder(options: Namespace) -> tuple[Result, RequirementError | None]:
    """A result that misses a requirement has its reports and no model."""
    clear_folder(options.output, (options.model, options.config, options.samples))
    resolved, model = resolve_config(options), read_file(options.model, "model")
    samples = read_file(options.samples, "samples") if options.samples else None
    failure = None
    try:
        with Progress() as progress:
            result = compile_model(model, resolved.config, progress.show, samples)
    except RequirementError as error:
        result, failure = Result(error.reports, error.summary, error.warnings), error
    write_folder(options.output, result.artifacts)
    return Result(result.artifacts, result.summary, (*resolved.warnings, *result.warnings)), failure


def _print_json(folder: Path, result: Result, failure: MicrokilnError | None) -> None:
    """With the names that a job has in the API."""
    outcome = {
        "status": "failed" if failure else "succeeded",
        "summary": result.summary or None,
        "warnings": result.warnings,
        "error": failure and {**failure.details, "code": failure.code, "detail": failure.message},
        "artifacts": {
            name: {"path": str(folder / name), "bytes": len(data)} for name, data in result.artifacts.items()
        },
    }
    say(json.dumps(outcome, indent=2))
