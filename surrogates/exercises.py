"""The checks of the course's exercises. They print a hint, because a traceback would show the answer."""

import traceback
from collections.abc import Callable
from typing import Any


class MissingAnswerError(Exception):
    """An exercise still has its placeholder, None."""


def require_answer(answer: Any) -> None:
    """End the current check if `answer` is None."""
    if answer is None:
        raise MissingAnswerError


def check_exercise(check: Callable[[], str | None]) -> None:
    """A decorator that calls `check` at once, and prints the outcome. No `Exception` propagates.

    The message of a failed assertion is the hint. Otherwise it prints what `check` returns, or "Correct."
    """
    try:
        print(check() or "Correct.")
    except MissingAnswerError:
        print("Not answered yet.")
    except Exception as error:
        print(f"Not yet. {_describe_error(error, check)}")


def _describe_error(error: Exception, check: Callable) -> str:
    """The hint, or else the exception and the student's line that led to it. Never a line of `check`."""
    if isinstance(error, AssertionError) and str(error):
        return str(error)
    frames = traceback.walk_tb(error.__traceback__)
    # Each notebook cell has its own file name, and all cells share their globals.
    student_frames = [
        (frame, line_number)
        for frame, line_number in frames
        if frame.f_globals is check.__globals__ and frame.f_code.co_filename != check.__code__.co_filename
    ]
    description = f"Checking your answer raised {type(error).__name__}: {error}"
    for frame in traceback.StackSummary.extract(student_frames[-1:]):
        description += f"\nIn {frame.name}, line {frame.lineno}: {frame.line}"
    return description
