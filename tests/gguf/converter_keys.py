"""Prints, as JSON, every key that llama.cpp's converter can write for each of the given classes.

The arguments are the converter's folder, and then MODULE.CLASS for each. It needs a process of its own, for
the converter's `gguf`. A key is found by reading the source: each `add_` method of the writer that the
class's methods can reach is followed to the key's constant.
"""

import ast
import functools
import inspect
import json
import pkgutil
import sys
import textwrap

sys.path.insert(0, sys.argv[1])

import conversion  # noqa: F401  (it puts its own `gguf` on the path)
import gguf

ENTRIES = ("__init__", "write")
TOKEN_KINDS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "eot", "eom")
WRITERS = ("gguf_writer", "gw")  # what the converter calls its writer


@functools.cache
def attributes_in(function):
    """Return each `owner.name` in a function's source, with the owner as text."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return [
        (ast.unparse(node.value), node.attr) for node in ast.walk(tree) if isinstance(node, ast.Attribute)
    ]


def method(classes, name):
    """Return the first definition of a method among these classes, and the classes after it."""
    for place, owner in enumerate(classes):
        found = vars(owner).get(name)
        function = getattr(found, "__func__", found)
        if inspect.isfunction(function):
            return inspect.unwrap(function), classes[place + 1 :]
    return None, ()


def writer_methods(model_class):
    """Return the names of the writer's methods that converting with this class can call."""
    found = set()
    seen = set()
    waiting = [method(model_class.__mro__, name) for name in ENTRIES]
    waiting += [method([gguf.SpecialVocab], "add_to_gguf"), method([gguf.Metadata], "set_gguf_meta_model")]
    while waiting:
        function, parents = waiting.pop()
        if function is None or function in seen:
            continue
        seen.add(function)
        for owner, name in attributes_in(function):
            named_class = function.__globals__.get(owner)
            if owner.rpartition(".")[2] in WRITERS:
                found.add(name)
            elif owner in ("self", "cls"):
                waiting.append(method(model_class.__mro__, name))
            elif owner == "super()":
                waiting.append(method(parents, name))
            elif inspect.isclass(named_class) and named_class.__module__.startswith("conversion"):
                waiting.append(method(named_class.__mro__, name))
            elif owner.endswith("Model") and named_class is None:  # imported inside the function
                waiting += [method(each.__mro__, name) for each in CLASSES if each.__name__ == owner]
    # SpecialVocab builds these names from the kind of token.
    return found | {
        name for kind in TOKEN_KINDS for name in (f"add_{kind}_token_id", f"add_add_{kind}_token")
    }


def keys_of(writer_method):
    function, _ = method([gguf.GGUFWriter], writer_method)
    keys = set()
    for owner, name in attributes_in(function) if writer_method.startswith("add_") and function else ():
        if owner.startswith("Keys."):
            keys.add(getattr(pkgutil.resolve_name(f"gguf:{owner}"), name))
    return {each for each in keys if isinstance(each, str)}


if __name__ == "__main__":
    CLASSES = [pkgutil.resolve_name(f"conversion.{each}") for each in sys.argv[2:]]
    CLASSES.append(pkgutil.resolve_name("conversion.mistral.MistralModel"))
    keys = [set().union(*map(keys_of, writer_methods(each))) for each in CLASSES]
    print(json.dumps({name: sorted(each) for name, each in zip(sys.argv[2:], keys, strict=False)}))
