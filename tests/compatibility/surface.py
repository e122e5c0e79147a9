"""Reads the names, parameters, commands and flags that tsm offers, and compares two readings."""

import argparse
import ast
import inspect
import re
import shlex
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from unittest import mock

import torch
from jsonargparse import ArgumentParser

from tests.compatibility.outputs import differences, plain
from tsm.cli import main

MODULES = ["tsm", "tsm.data", "tsm.inference", "tsm.ops", "tsm.training"]


def read_names(program):
    """Each public name, with its parameters if it is a function, a method or a class."""
    owners = {name: (module := import_module(name), module.__all__) for name in MODULES}
    for name, (owner, members) in program.documented_members().items():
        owners[name] = owner, members.split()
    return {
        f"{name}.{member}": parameters_of(getattr(owner, member))
        for name, (owner, members) in owners.items()
        for member in members
        if hasattr(owner, member)
    }


def parameters_of(value):
    is_class = inspect.isclass(value) and not issubclass(value, Exception)
    if not (is_class or inspect.isroutine(value)):
        return {}
    parameters = {}
    for position, (name, parameter) in enumerate(inspect.signature(value).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        # Each key is a freedom of the caller's, so losing one is a break and gaining one is not.
        parameters[name] = about = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            about["position"] = position
        if parameter.kind != parameter.POSITIONAL_ONLY:
            about["keyword"] = True
        if parameter.default is not parameter.empty:
            about["default"] = repr(parameter.default)
    return parameters


def read_commands():
    """Each command's arguments and flags. The flags of `train` include every setting."""
    (commands,) = (action.choices for action in _parser()._actions if action.choices)
    return {command: _arguments(command) for command in commands}


def _parser(*command):
    with (
        mock.patch.object(ArgumentParser, "print_help", autospec=True) as print_help,
        suppress(SystemExit),
    ):
        main([*command, "--help"])
    return print_help.call_args.args[0]


def _arguments(command):
    parser, arguments = _parser(command), {}
    text = parser.format_help()
    positions = (f"argument {number}" for number in range(1, 10))
    for action in parser._actions:
        if action.dest == "help" or action.help == argparse.SUPPRESS:
            continue
        for name in action.option_strings or [next(positions)]:
            arguments[name] = about = {}
            is_setting = command == "train" and ("." in name or name == "--device")
            if action.nargs in ("+", "*"):
                about["several"] = True
            if action.option_strings and not re.search(rf"(?<!\[){name}\b", parser.format_usage()):
                about["default"] = plain(action.default) if is_setting else "optional"
            if choices := re.search(rf"^  {name} {{([\w,]+)}}", text, re.MULTILINE):
                about["choices"] = dict.fromkeys(choices[1].split(","), True)
    return arguments


def read_pickled_classes():
    """The classes of ours that the pickles under the working folder name."""
    names = map(torch.serialization.get_unsafe_globals_in_checkpoint, Path().rglob("*.pt"))
    return sorted(name for name in set().union(*names) if name.startswith("tsm."))


def breaks(recorded, today):
    """How a caller of the recorded functions or commands could fail today."""
    yield from differences(recorded, today)
    for name in recorded.keys() & today.keys():
        for parameter in today[name].keys() - recorded[name].keys():
            if "default" not in today[name][parameter]:
                yield f"/{name}/{parameter} is new and has no default"


def unused(surface, program):
    """The recorded names, parameters, commands and flags that the program's text lacks."""
    names, given = set(), defaultdict(set)
    for node in ast.walk(ast.parse(inspect.getsource(program))):
        match node:
            case ast.Attribute(attr=name):
                names.add(name)
            case ast.Call(func=called, args=positional, keywords=keywords):
                used = {*range(len(positional)), *(keyword.arg for keyword in keywords)}
                match called:
                    case ast.Attribute(attr=name):
                        given[name] |= used
                    case ast.Call(func=ast.Attribute(attr=name)):  # as in tsm.ConvShift()(x, y)
                        given[f"{name}()"] |= used
            case ast.Constant(value=str(text)) if text.startswith("tsm "):
                _, command, *words = shlex.split(text)
                leading = list(takewhile(lambda word: not word.startswith("--"), words))
                numbered = (f"argument {number}" for number, _ in enumerate(leading, 1))
                given[f"tsm {command}"] |= {*words, *numbered}

    for path, parameters in surface["names"].items():
        owner, name = path.rsplit(".", 1)
        name = f"{owner}()" if name in ("forward", "__call__") else name
        if name not in names | given.keys():
            yield path
        for parameter, about in parameters.items():
            if not given[name] & {parameter, about.get("position", parameter)}:
                yield f"{path}({parameter})"
    for command, arguments in surface["commands"].items():
        if f"tsm {command}" not in given:
            yield f"tsm {command}"
        yield from (f"tsm {command} {name}" for name in arguments.keys() - given[f"tsm {command}"])
