"""Run vLLM's bookkeeping and sampling kernels on NumPy, from their own source.

Triton's interpreter takes milliseconds for each request in each of them. No kernel is copied here, so they
remain right for every release of vLLM.
"""

import ast
import inspect
import itertools
import textwrap
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime.autotuner import Heuristics
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

from . import numpy_language

LaunchGrid = tuple[int, ...] | Callable[[dict[str, object]], tuple[int, ...]]


class UnknownOperation(AttributeError):
    """A kernel uses something that `numpy_language` lacks."""


class _Translator(ast.NodeTransformer):
    """This makes a kernel's source plain Python. NumPy has no `x.to(type)`, so that becomes `tl.cast`."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        for parameter in node.args.args:
            parameter.annotation = None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            node.args.insert(0, node.func.value)
            node.func = ast.Attribute(ast.Name("tl", ast.Load()), "cast", ast.Load())
        return self.generic_visit(node)


def _translated(kernel: InterpretedFunction, language: SimpleNamespace) -> Callable[..., object]:
    """Give a kernel, with the Triton functions that it calls, as Python in which `tl` is `language`."""
    source = kernel.fn
    tree = _Translator().visit(ast.parse(textwrap.dedent(inspect.getsource(source))))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("tl"), operation) if not hasattr(language, operation):
                raise UnknownOperation(f"it uses tl.{operation}")

    scope: dict[str, Callable[..., object] | SimpleNamespace] = {"tl": language}
    for name, value in inspect.getclosurevars(source).globals.items():
        if isinstance(value, InterpretedFunction):
            scope[name] = _translated(value, language)
        elif name not in ("tl", *dir(language)):
            raise UnknownOperation(f"it uses {name}")
    ast.increment_lineno(ast.fix_missing_locations(tree), source.__code__.co_firstlineno - 1)
    exec(compile(tree, source.__code__.co_filename, "exec"), scope)
    function = scope[source.__name__]
    assert callable(function)
    return function


class NumpyKernel(KernelInterface):
    """This kernel is launched as Triton's are, and runs its programs in turn on NumPy."""

    def __init__(self, interpreted: InterpretedFunction) -> None:
        self.interpreted = interpreted
        self.arg_names = interpreted.arg_names
        self._grid: tuple[int, ...] = ()
        self._program: tuple[int, ...] = ()
        language = SimpleNamespace(**vars(numpy_language))
        language.program_id = lambda axis: self._program[axis]
        language.num_programs = lambda axis: self._grid[axis]
        self._function = _translated(interpreted, language)

    def run(self, *args: object, grid: LaunchGrid, warmup: bool, **kwargs: object) -> None:
        """Run every program of the grid, one after another. A warm-up does nothing."""
        if warmup:
            return
        if callable(grid):  # of the arguments, by name
            grid = grid(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        arguments = [_argument(each) for each in args]
        # The others are options for a card, such as `num_warps`.
        named = {name: _argument(each) for name, each in kwargs.items() if name in self.arg_names}
        self._grid = grid
        with np.errstate(all="ignore"):  # masked logits are infinite
            for program in itertools.product(*map(range, grid)):
                self._program = program
                self._function(*arguments, **named)


def _argument(value: object) -> object:
    return numpy_language.pointer_to(value) if isinstance(value, torch.Tensor) else value


def on_numpy(kernel: KernelInterface) -> KernelInterface:
    """Give the same kernel, run on NumPy. Raises UnknownOperation."""
    if isinstance(kernel, Heuristics):
        return Heuristics(on_numpy(kernel.fn), kernel.arg_names, kernel.values)
    if not isinstance(kernel, InterpretedFunction):
        raise UnknownOperation(f"it is a {type(kernel).__name__}")
    return NumpyKernel(kernel)
