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

from flydsl import dtypes
from flydsl.cli.options import import_named, is_python_file
from flydsl.cli.recipes import MODELS, RECIPES, Step, empty
from flydsl.errors import CompileError, ToolchainError
from flydsl.runtime.launch.recording import Recorder
from flydsl.runtime.torch_ops.ops import DEFINITIONS
from flydsl.runtime.torch_ops.signature import NO_DEFAULT, Parameter, evaluate
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.fields import Fields
from flydsl.runtime.tuning.spelling import find_operator, meaning, spelled_as

_META = torch.device("meta")
_WORDS = {"true": True, "false": False, "none": None}


def expand(subjects: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(each for subject in subjects for each in MODELS.get(subject.lower(), [subject])))


def resolve(subject: str) -> Callable[[], Step]:
    """What to call once for each target. It returns what to call for each token count."""
    name, *words = _words(subject) or [""]
    if is_python_file(name):
        return functools.partial(_run_script, name, words)
    fields = dict(map(_field, words))
    name = spelled_as(name, RECIPES)
    if name not in RECIPES:
        name = find_operator(name, {**DEFINITIONS, **OPERATORS}) or name
    if name in RECIPES:
        return functools.partial(RECIPES[name], **_checked_fields(name, RECIPES[name], fields))
    if name in DEFINITIONS and (name not in OPERATORS or "tokens" in fields.values()):
        return lambda: functools.partial(_call_op, name, fields)
    if name in OPERATORS:
        return lambda: functools.partial(_call_example, OPERATORS[name], fields)
    module, _, function = name.rpartition(":")
    if not module or module.endswith(":"):
        own = [each for each in {**DEFINITIONS, **OPERATORS} if not each.startswith("flydsl::")]
        raise ValueError(
            f"there is nothing called {name!r} to build: there are {', '.join([*MODELS, *RECIPES, *own])}, "
            "FILE.py and FILE.py:FUNCTION, and --import loads your ops"
        )
    if not callable(found := getattr(import_named(module), function, None)):
        raise ValueError(f"{module} has no function {function!r}")
    return lambda: functools.partial(found, _META, **fields)


def _words(subject: str) -> list[str]:
    """As a shell would split them, except that the path of a file that exists needs no quotes."""
    for suffix in re.finditer(r"\.py(:\w+)?(?=\s|$)", subject, re.IGNORECASE):
        if os.path.isfile(subject[: suffix.start() + len(".py")]):
            return [subject[: suffix.end()], *_split(subject[suffix.end() :])]
    words = _split(subject)
    is_one_path = is_python_file(subject) and "=" not in subject and not any(map(is_python_file, words[:1]))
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
        if hints.get(field) is int and (type(value) is not int or value < (field != "extra")):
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
    operator(*operator.example(_META, tokens, **operator.fields.arguments(fields))[0])


def _call_op(name: str, fields: Mapping[str, Any], tokens: int) -> None:
    """The fields are sizes, scalars, and the types of tensors. An optional tensor is passed if its type is given.

    Leading axes, `...`, become one axis of tokens.
    """
    known = {field: tokens if value == "tokens" else value for field, value in fields.items()}
    inputs = {parameter.name: parameter for parameter in DEFINITIONS[name].inputs}
    sizes = {size for parameter in inputs.values() for size in parameter.shape if isinstance(size, str)}
    if unknown := known.keys() - inputs.keys() - sizes:
        raise ValueError(f"{name} has no size or input {min(unknown)}")
    known = {p.name: p.default for p in inputs.values() if p.scalar and p.default is not NO_DEFAULT} | known

    def type_of(parameter: Parameter) -> dtypes.DType:
        if parameter.like:
            return type_of(inputs[parameter.like])
        if len(parameter.dtypes) == 1 and parameter.name not in known:
            return parameter.dtypes[0]
        given = str(known[parameter.name])
        if not (found := dtypes.BY_TORCH_NAME.get(f"torch.{meaning(given)}")):
            raise ValueError(f"{parameter.name} must be one of {', '.join(dtypes.BY_NAME)}, got {given}")
        return found

    def argument(parameter: Parameter) -> Any:
        if parameter.optional and known.get(parameter.name) is None:
            return None
        if parameter.scalar:
            return known[parameter.name]
        shape = [tokens] * parameter.leading + [evaluate(size, known) for size in parameter.shape]
        dtype = type_of(parameter)
        return empty(dtype.torch_name, *([*shape[:-1], shape[-1] // 2] if dtype is dtypes.f4e2m1 else shape))

    try:
        arguments = [argument(parameter) for parameter in inputs.values()]
    except KeyError as error:
        raise ValueError(f"{name} needs a value for {error.args[0]}, as in '{name} {error.args[0]}=...'") from None
    functools.reduce(getattr, name.split("::"), torch.ops)(*arguments)  # type: ignore[operator]
