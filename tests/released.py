"""Describe what the manual shows, as data. `tests/stored/released-*.json` are these, made at each release."""

import inspect


def signatures(module):
    def described(thing):
        parameters = inspect.signature(thing).parameters.values()
        return [[each.name, each.kind.name, repr(each.default)] for each in parameters]

    found = {name: described(getattr(module, name)) for name in module.__all__}
    return found | {"Fp8Weight.to": described(module.Fp8Weight.to)}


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
