"""A change to vLLM as a record: where, why, how to tell that it still fits, and how to undo it."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

_ABSENT = object()
Hook = Callable[..., Any]


class MovedSeam(Exception):
    """Something that a patch leans on is not as it was in the releases that were tested."""


@dataclass
class Patch:
    """One change to vLLM."""

    target: str  # "module:Owner.attribute", or "module:table.key" for a dict
    reason: str
    remove_when: str
    make: Callable[[Any], object]  # from what is there now to what replaces it
    parameters: tuple[str, ...] | None = None  # how its signature must begin; None if it is no function
    probe: Callable[[], object] | None = None  # raises MovedSeam, or fails to find something
    importers: tuple[str, ...] = ()  # modules whose copy of the name is replaced, in place of the target
    _replaced: list[tuple[object, str, object]] = field(default_factory=list, repr=False)

    @property
    def applied(self) -> bool:
        return bool(self._replaced)

    def holders(self) -> list[tuple[object, str]]:
        """List each class, module or table that holds the target, with the name that it has there."""
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        if not self.importers:
            return [(pkgutil.resolve_name(f"{module}:{owner}"), name)]
        found = [(each, name) for each in map(importlib.import_module, self.importers) if name in vars(each)]
        if not found:
            raise AttributeError("no method imports it")
        return found

    def check(self) -> None:
        """Raise MovedSeam unless the target is still as the patch expects."""
        try:
            for owner, name in self.holders():
                if self.parameters is not None:
                    expect_parameters(getattr(owner, name), self.parameters, self.target)
            if self.probe is not None:
                self.probe()
        except (ImportError, AttributeError) as error:
            raise MovedSeam(f"{self.target} has moved ({error})") from error

    @property
    def problem(self) -> str:
        """Say why it does not fit this vLLM, or nothing."""
        try:
            self.check()
        except MovedSeam as error:
            return str(error)
        return ""

    def apply(self) -> None:
        if self.applied:
            return
        for owner, name in self.holders():
            found = (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)
            _put(owner, name, self.make(inspect.getattr_static(owner, name, None)))
            self._replaced.append((owner, name, found))

    def undo(self) -> None:
        while self._replaced:
            _put(*self._replaced.pop())


class Group(list[Patch]):
    """The patches of one feature, which are applied together or not at all.

    A scoped group lasts only inside `applied`, and there each patch that fits stands on its own.
    `is_needed` is false where vLLM has a hook that does the group's work.
    """

    def __init__(
        self, when: str, *patches: Patch, scoped: bool = False, is_needed: Callable[[], bool] = lambda: True
    ) -> None:
        super().__init__(patches)
        self.when = when
        self.scoped = scoped
        self.is_needed = is_needed

    def around(self, target: str, **about: Any) -> Callable[[Hook], Hook]:
        """Record a hook that is called with vLLM's function, then its arguments under vLLM's names."""

        def record(hook: Hook) -> Hook:
            named = inspect.getfullargspec(hook).args[1:]
            self.append(Patch(target, make=functools.partial(_wrap, hook), parameters=tuple(named), **about))
            return hook

        return record

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in [each for each in self if not (each.applied or each.problem)]:
                patch.apply()
                stack.callback(patch.undo)
            yield


def _wrap(hook: Hook, found: Any) -> object:
    """Put the hook round what was found, which may be a class method or a static one."""
    upstream = getattr(found, "__func__", found)

    @functools.wraps(upstream)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(upstream, *args, **kwargs)

    return replacement if upstream is found else type(found)(replacement)


def _put(owner: object, name: str, value: object) -> None:
    if isinstance(owner, dict) and value is _ABSENT:
        del owner[name]
    elif isinstance(owner, dict):
        owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def expect_parameters(function: Hook, expected: tuple[str, ...], name: str) -> None:
    found = tuple(inspect.signature(getattr(function, "__func__", function)).parameters)
    if found[: len(expected)] != expected:
        raise MovedSeam(f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})")


def lacks(target: str) -> bool:
    """Whether this vLLM has nothing of that name, which is written as a patch's target is."""
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return True
    return False
