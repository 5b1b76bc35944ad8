"""What `flydsl build` and `inspect` take: a shipped operator or model, or a user's op, function or script."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
import runpy
import shlex
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from flydsl.cli.imports import import_named, is_python_file
from flydsl.cli.op_calls import call_op
from flydsl.cli.recipes import MODELS, RECIPES, Step
from flydsl.errors import CompileError, ToolchainError
from flydsl.kernels.integrations.model_configs import served_model
from flydsl.runtime.launch.recording import Recorder
from flydsl.runtime.torch_ops.ops import DEFINITIONS
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.fields import Fields
from flydsl.runtime.tuning.spelling import find_operator, spelled_as

_META = torch.device("meta")
_WORDS = {"true": True, "false": False, "none": None}
_MAY_BE_ZERO = {"extra"}  # of the recipes' integers


def expand(subjects: Sequence[str]) -> list[str]:
    """With each model's operators in its place, and nothing twice."""
    expanded = [each for subject in subjects for each in MODELS.get(subject.lower(), [subject])]
    return list(dict.fromkeys(expanded))


def resolve(subject: str) -> Callable[[], Step]:
    """What to call once for each target. It returns what to call for each token count."""
    name, *words = _words(subject) or [""]
    if is_python_file(name):
        return functools.partial(_run_script, name, words)
    fields = dict(map(_field, words))
    if name.lower().endswith(".json"):
        if not os.path.isfile(name):
            raise ValueError(f"there is no file {name}")
        return functools.partial(served_model, **_checked_fields(name, served_model, fields | {"path": name}))
    name = spelled_as(name, RECIPES)
    if name not in RECIPES:
        name = find_operator(name, {**DEFINITIONS, **OPERATORS}) or name
    if name in RECIPES:
        return functools.partial(RECIPES[name], **_checked_fields(name, RECIPES[name], fields))
    if name in DEFINITIONS and (name not in OPERATORS or "tokens" in fields.values()):
        return lambda: functools.partial(call_op, name, fields)
    if name in OPERATORS:
        return lambda: functools.partial(_call_example, OPERATORS[name], fields)
    function = _function_named(name)
    return lambda: functools.partial(function, _META, **fields)


def _function_named(name: str) -> Callable[..., object]:
    """As in FILE.py:FUNCTION."""
    module, _, function = name.rpartition(":")
    if not module or module.endswith(":"):
        own = [each for each in {**DEFINITIONS, **OPERATORS} if not each.startswith("flydsl::")]
        raise ValueError(
            f"there is nothing called {name!r} to build: there are {', '.join([*MODELS, *RECIPES, *own])}, "
            "FILE.py and FILE.py:FUNCTION, and --import loads your ops"
        )
    found: Callable[..., object] | None = getattr(import_named(module), function, None)
    if not callable(found):
        raise ValueError(f"{module} has no function {function!r}")
    return found


def _words(subject: str) -> list[str]:
    """As a shell would split them, except that the path of a file that exists needs no quotes."""
    for suffix in re.finditer(r"(\.py|\.json)(:\w+)?(?=\s|$)", subject, re.IGNORECASE):
        if os.path.isfile(subject[: suffix.end(1)]):
            return [subject[: suffix.end()], *_split(subject[suffix.end() :])]
    words = _split(subject)
    starts_with_a_script = any(map(is_python_file, words[:1]))
    is_one_path = is_python_file(subject) and "=" not in subject and not starts_with_a_script
    return [subject] if is_one_path else words


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"{text.strip()!r} is no file, and cannot be split into words: {error}") from None


def record(
    recorder: Recorder, subject: str, target: str, counts: Sequence[int], tick: Callable[[], object] = lambda: None
) -> None:
    """Notes the kernels that a subject launches. `tick` is called after each token count."""
    start = resolve(subject)
    before = recorder.launches
    place = f"{subject!r} for {target}"
    try:
        with recorder.recording(target):
            step = start()
            for tokens in counts:
                place = f"{subject!r} for {target} and tokens={tokens}"
                step(tokens)
                tick()
    except (CompileError, ToolchainError):
        raise
    except Exception as error:  # from the user's own code, as likely as not
        raise ValueError(f"{place} failed: {type(error).__name__}: {error}") from error
    if recorder.launches == before:
        raise ValueError(f"{subject!r} launched no kernel")


def _field(word: str) -> tuple[str, Any]:
    name, _, text = word.partition("=")
    if not name.isidentifier() or not text:
        raise ValueError(f"expected name=value, got {word!r}")
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name, _WORDS.get(text.lower(), text)


def _checked_fields(name: str, recipe: Callable[..., Step], fields: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(recipe)
    arguments = Fields(recipe).arguments(fields)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(f"{name} has the fields {', '.join(signature.parameters) or 'none'}: {error}") from None
    hints = typing.get_type_hints(recipe)
    for field, value in arguments.items():
        least = 0 if field in _MAY_BE_ZERO else 1
        if hints.get(field) is int and (type(value) is not int or value < least):
            raise ValueError(f"{field} must be a positive whole number, got {value}")
    return arguments


def _run_script(path: str, arguments: Sequence[str]) -> Step:
    if not os.path.isfile(path):
        raise ValueError(f"there is no file {path}")
    before = sys.argv
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise ValueError(f"it exited with {ending.code!r}") from None
    finally:
        sys.argv = before
    return lambda tokens: None


def _call_example(operator: Tuned, fields: Mapping[str, Any], tokens: int) -> None:
    if operator.example is None:
        raise ValueError(f"{operator.name} has no `example`: name a function that calls it, as FILE.py:FUNCTION")
    calls = operator.example(_META, tokens, **operator.fields.arguments(fields))
    operator(*calls[0])
