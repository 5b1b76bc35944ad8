"""Describes the public names, their arguments and the command line as plain data, in any release."""

import argparse
import dataclasses
import enum
import inspect
from unittest import mock

import torch

import flydsl as fly
from flydsl import cli, kernels

MADE_BY_THE_COMPILER = {"Kernel", "Tensor", "Tile", "DType", "CompiledKernel"}  # so their constructors are not public


def describe():
    names = {}
    for module in (fly, kernels):
        for name in module.__all__:
            names |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    compiled = fly.compile(fly.kernel(lambda x: None), torch.zeros(1))
    names |= _describe("CompiledKernel", type(compiled))
    names |= {f"CompiledKernel.{name}": None for name in vars(compiled) if not name.startswith("_")}
    return {"names": names, "commands": _commands("flydsl", _parser())}


def _describe(name, value):
    """For each name: a function's parameters, an enum member's value, or None."""
    if not isinstance(value, type):
        return {name: parameters(value) if inspect.isroutine(value) else None}
    if issubclass(value, enum.Enum):
        return {name: None} | {f"{name}.{member.name}": member.value for member in value}
    members = {}
    for base in reversed(value.__mro__):
        if base.__module__.startswith("flydsl"):
            members |= vars(base)
    is_made_by_users = "__init__" in members and value.__name__ not in MADE_BY_THE_COMPILER
    found = {name: parameters(value) if is_made_by_users else None}
    if dataclasses.is_dataclass(value):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    for member, each in members.items():
        if not member.startswith("_"):
            found[f"{name}.{member}"] = parameters(each)[1:] if inspect.isfunction(each) else None
    return found


def parameters(function):
    """Each one's name, its kind, and the text of its default or None."""
    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


def _parser():
    nothing = argparse.Namespace(run=lambda options: 0)
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, return_value=nothing) as parse:
        cli.main([])
    return parse.call_args.args[0]


def _commands(command, parser):
    found = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= _commands(f"{command} {name}", inner)
            continue
        facts = {
            "nargs": action.nargs,
            "default": repr(action.default),
            "required": action.required,
            "choices": list(action.choices or ()),
        }
        for spelling in action.option_strings or [action.dest]:
            found[f"{command} {spelling}"] = facts
    return found
