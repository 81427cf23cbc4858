import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_ABSENT = object()


class MovedSeam(Exception):
    pass


@dataclass
class Patch:
    target: str  # "module:Owner.attribute", or "module:table.key" for a dict
    reason: str
    remove_when: str
    make: Callable[[Any], Any]  # from what is there now to what replaces it
    parameters: tuple[str, ...] | None = None  # how its signature must begin; None if we add the attribute
    probe: Callable[[], None] | None = None  # raises MovedSeam
    applied: bool = False
    _replaced: Any = field(default=_ABSENT, repr=False)

    def place(self) -> tuple[Any, str]:
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")
        return pkgutil.resolve_name(f"{module}:{owner}"), name

    def check(self) -> None:
        try:
            owner, name = self.place()
            if self.parameters is not None:
                expect_parameters(getattr(owner, name), self.parameters, self.target)
            if self.probe is not None:
                self.probe()
        except (ImportError, AttributeError) as error:
            raise MovedSeam(f"{self.target} has moved ({error})") from error

    def apply(self) -> None:
        if not self.applied:
            owner, name = self.place()
            self._replaced = (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)
            _put(owner, name, self.make(inspect.getattr_static(owner, name, None)))
            self.applied = True

    def undo(self) -> None:
        if self.applied:
            _put(*self.place(), self._replaced)
            self.applied = False


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner.pop(name) if value is _ABSENT else owner.update({name: value})
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def expect_parameters(function: Callable[..., Any], expected: tuple[str, ...], name: str) -> None:
    found = tuple(inspect.signature(function).parameters)
    if found[: len(expected)] != expected:
        raise MovedSeam(f"{name} takes ({', '.join(found)}), not ({', '.join(expected)})")


def patch(
    into: list[Patch],
    target: str,
    parameters: tuple[str, ...] | None,
    *,
    reason: str,
    remove_when: str,
    probe: Callable[[], None] | None = None,
) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """Record the decorated function as the maker of a replacement. Nothing is applied."""

    def record(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
        into.append(Patch(target, reason, remove_when, make, parameters, probe))
        return make

    return record
