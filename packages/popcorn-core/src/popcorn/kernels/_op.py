"""The object that users call."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from popcorn import _config
from popcorn._compile import boundary  # noqa: F401  (registers the ops that exported programs hold)
from popcorn._dispatch.call import has_no_values
from popcorn._dispatch.explanation import Explanation
from popcorn._dispatch.router import Router
from popcorn._errors import unknown
from popcorn._records.record import REFERENCE
from popcorn._registry import IMPLEMENTATIONS, runner, usable_here
from popcorn._sharding import entry as sharding
from popcorn.kernels._warm import generate_call
from popcorn.plugin import Backend, Implementation
from popcorn.spec._contract import Spec
from popcorn.spec._rules import Rule, ask

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_SWITCHES = {"backend": str | None, "validate": bool | None, "bench": bool | None}


class Op(Generic[_Result]):
    """A function with one reference and any number of implementations."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._router = spec, Router(spec, self)
        self.reference: Callable[..., _Result] = spec.reference
        self.__name__ = self.__qualname__ = spec.name

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        if is_dynamo_compiling():
            from popcorn._compile import dynamo

            dynamo.restart_with_generated_calls()
        else:
            self._generate_call()
        return self(*args, **kwargs)

    def _generate_call(self) -> None:
        """Each op has a class of its own. Generating its call on first use keeps the import quick."""
        type(self).__call__ = generate_call(self._spec, self._router.cache, self._miss)  # type: ignore[method-assign]

    def _miss(self, key: Hashable, values: tuple[Any, ...], *keywords: Any) -> Any:
        if any(map(has_no_values, values)):
            from popcorn._compile import tracing  # imports sympy

            return tracing.call(self._router, values, *keywords)
        if sharding.is_sharded(self._router, values):
            return sharding.call(self._router, values, *keywords)
        return self._router.miss(key, values, *keywords)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        signature = inspect.signature(self.reference)
        extra = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in _SWITCHES.items()
        ]
        own = [
            param.replace(annotation=param.annotation | None) if name in self._spec.absent else param
            for name, param in signature.parameters.items()
        ]
        return signature.replace(parameters=[*own, *extra])

    def _values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        try:
            bound = inspect.signature(self.reference).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        for name, make in self._spec.absent.items():
            if bound.arguments[name] is None:
                bound.arguments[name] = ask(make, bound.arguments)
        return tuple(bound.arguments.values())

    def explain(
        self,
        *args: Any,
        backend: str | None = None,
        validate: bool | None = None,
        bench: bool | None = None,
        **kwargs: Any,
    ) -> Explanation:
        """Say what this call would run and why. Runs nothing, unless `validate` or `bench` is on."""
        values = sharding.local_values(self._router, self._values(args, kwargs))
        return self._router.explain(values, backend, validate, bench)

    def backends(self) -> tuple[str, ...]:
        """The backends that are registered for this op, starting with "torch", the reference."""
        return tuple(dict.fromkeys(impl.backend.name for impl in self._router.implementations().values()))

    def available_backends(self) -> tuple[str, ...]:
        """Those whose library is installed at a supported version, and whose device is present."""
        backends = (impl.backend for impl in self._router.implementations().values())
        return tuple(dict.fromkeys(backend.name for backend in backends if not usable_here(backend)))

    def register(self, name: str, *limits: Rule, **needs: Any) -> Callable[[_Function], _Function]:
        """Decorator that adds an implementation. It is measured on first use, and runs if it passes and wins.

        `limits` are the calls it cannot take, and `needs` are `popcorn.plugin.Backend`'s keywords, such as
        `devices`, `dtypes` and `library`. An optional parameter that it leaves out is a limit too.
        """
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f'{self.__name__}: write @{self.__name__}.register("a_name"), got {name!r}')
        backend = Backend(name, **{"dtypes": (), **needs})

        def decorate(fn: _Function) -> _Function:
            taken = self._router.implementations().get(name)
            if name in self.backends() and not (taken and taken.name != REFERENCE and _same_place(taken.target, fn)):
                raise ValueError(f"{self.__name__}: {name!r} is already registered; choose another name")
            impl = Implementation(self.__name__, backend, fn, limits)
            runner(self._spec, impl)  # a signature that doesn't fit raises here, not in some later call
            IMPLEMENTATIONS[self.__name__][name] = impl
            self._router.decider.forget()
            return fn

        return decorate

    def __getitem__(self, backend: str) -> "Forced[_Result]":
        if not is_dynamo_compiling():  # where the call does this
            self._router.named(backend)
        return Forced(self, backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self.__name__,)

    def __repr__(self) -> str:
        return f"<popcorn op {self.__name__}>"


class Forced(Generic[_Result]):
    """`op["name"]`: call it to run that backend, or enter it to force the backend inside a block."""

    def __init__(self, op: Op[_Result], backend: str) -> None:
        self._op, self._backend = op, backend

    def __call__(self, *args: Any, **kwargs: Any) -> _Result:
        return self._op(*args, backend=self._backend, **kwargs)

    def __enter__(self) -> Op[_Result]:
        _config.enter(forced=((self._op.__name__, self._backend),))
        return self._op

    def __exit__(self, *exception: object) -> None:
        _config.leave()

    def __repr__(self) -> str:
        return f"<popcorn op {self._op.__name__}[{self._backend!r}]>"


class _UnknownOp(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the sentence


class _Kernels(Mapping[str, Op[Any]]):
    def __getitem__(self, name: str) -> Op[Any]:
        if name not in _OPS:
            raise _UnknownOp(unknown("op", name, _OPS))
        return _OPS[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(_OPS))

    def __len__(self) -> int:
        return len(_OPS)

    def __repr__(self) -> str:
        return f"<popcorn ops {', '.join(self)}>"


_OPS: dict[str, Op[Any]] = {}
KERNELS: Mapping[str, Op[Any]] = _Kernels()


def _find(name: str) -> Op[Any]:
    return KERNELS[name]


def _same_place(old: object, new: object) -> bool:
    """Whether `new` redefines `old`, as when a notebook cell runs again."""
    places = [(getattr(fn, "__module__", None), getattr(fn, "__qualname__", "<lambda>")) for fn in (old, new)]
    return places[0] == places[1] and "<lambda>" not in places[0][1]


def add_op(spec: Spec) -> Op[Any]:
    if (taken := _OPS.get(spec.name)) and not _same_place(taken.reference, spec.reference):
        raise ValueError(f"{spec.name} is already an op, from {taken.reference.__module__}; rename the function")
    if taken:
        IMPLEMENTATIONS.pop(spec.name, None)
    own = {"__doc__": spec.reference.__doc__, "__module__": spec.reference.__module__}
    op = _OPS[spec.name] = type(spec.name, (Op,), own)(spec)
    return op


@overload
def kernel(reference: Callable[..., _Result], /) -> Op[_Result]: ...
@overload
def kernel(**declaration: Any) -> Callable[[Callable[..., _Result]], Op[_Result]]: ...
def kernel(reference: Callable[..., Any] | None = None, /, **declaration: Any) -> Any:
    """Turn an annotated PyTorch function into an op, with argument checks, dispatch and the harness.

    requires: `Rule`s that valid inputs satisfy.
    derived: dimensions that are functions of the others, by name.
    twins: dimensions that usually equal another one, by name.
    shapes: the sizes to measure at, as dicts; a tuple of sizes stands for each of them.
    options: the optional arguments to measure with, as dicts; True stands for a tensor that is present.
    flops: the forward pass's matrix FLOPs, as a function of the dimensions.
    backward_elements: how many the backward pass has to move, if it need not read the inputs again; likewise.
    needed: by a tensor's name, or "flops", the share of it that a call needs, as of a table that it indexes; likewise.
    updates: the names of the tensors that it writes in place.
    float8: "inputs" or "results", for an op that rounds those to 8 bits.
    """
    if reference is None:
        return lambda fn: kernel(fn, **declaration)
    if not inspect.isfunction(reference) or not reference.__name__.isidentifier():
        raise TypeError(f"@popcorn.kernel decorates a named function, got {reference!r}")
    spec = Spec(reference, **declaration)
    spec.verify()
    return add_op(spec)
