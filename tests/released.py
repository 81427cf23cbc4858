"""Describe the public interface as data. `tests/stored/released-*.json` are these, made at each release."""

import contextlib
import dataclasses
import inspect
import io
import json


def signatures(module):
    def described(thing):
        parameters = inspect.signature(thing).parameters.values()
        return [[each.name, each.kind.name, repr(each.default)] for each in parameters]

    found = {name: described(getattr(module, name)) for name in module.__all__}
    return found | {"Fp8Weight.to": described(module.Fp8Weight.to)}


def attributes(module):
    kinds = {name: getattr(module, name) for name in module.__all__}
    return {
        n: [f.name for f in dataclasses.fields(k)] for n, k in kinds.items() if dataclasses.is_dataclass(k)
    }


def flags(parser):
    return {
        verb: {
            "/".join(action.option_strings) or action.dest: {
                "nargs": action.nargs,
                "default": action.default,
                "choices": list(action.choices or ()),
            }
            for action in sub._actions
        }
        for verb, sub in parser._subparsers._group_actions[0].choices.items()
    }


def key_paths(value, path=""):
    """Every key of a JSON report, with the type of what it holds."""
    if isinstance(value, dict):
        return {each for key, inner in value.items() for each in key_paths(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {each for inner in value for each in key_paths(inner, f"{path}[]")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path if value is None else f"{path}: {kind}"}


def report_keys(main, command):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main([*command.split(), "--json"])
    return sorted(key_paths(json.loads(out.getvalue())))
