"""References to values that stay with their owners."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from plait._extension import native
from plait.rpc._agent import WorkerInfo, call_timeout, current
from plait.rpc._calls import Worker, encode_call, result_of, rpc_async, rpc_sync, run
from plait.rpc._pickling import Reference, trusted

_T = TypeVar("_T")


class RRef(Reference, Generic[_T]):
    """The value lives until no worker has a reference to it. `RRef(value)` keeps it here."""

    _known_methods: frozenset[str] = frozenset()

    def __init__(self, value: _T, type_hint: object = None) -> None:
        self._inner = current().inner.own(value)

    def owner(self) -> WorkerInfo:
        if self._inner.owner() < 0:
            raise RuntimeError("this reference's owner has left the job, and the value with it")
        return WorkerInfo(self._inner.owner_name(), self._inner.owner())

    def owner_name(self) -> str:
        return self.owner().name

    def is_owner(self) -> bool:
        return self._inner.is_owner()

    def confirmed_by_owner(self) -> bool:
        return self._inner.is_confirmed()

    def to_here(self, timeout: float = -1.0) -> _T:
        """A copy, or on the owner the value itself."""
        if self.is_owner():
            return self._local(call_timeout(timeout))
        return result_of(current(), self._inner.fetch(call_timeout(timeout)))  # type: ignore[no-any-return]

    def local_value(self) -> _T:
        return self._local(None)

    def _local(self, timeout: int | None) -> _T:
        try:
            return self._inner.local_value(timeout)  # type: ignore[no-any-return]
        except native.RemoteError as remote:
            failure = remote.args
        raise current().decoder.exception(*failure)

    def rpc_sync(self, timeout: float = -1.0) -> Any:
        """A proxy: `ref.rpc_sync().method(...)` calls the value's method on its owner."""
        return _Proxy(self, rpc_sync, timeout)

    def rpc_async(self, timeout: float = -1.0) -> Any:
        return _Proxy(self, rpc_async, timeout)

    def remote(self, timeout: float = -1.0) -> Any:
        return _Proxy(self, remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """With the value as the loss. Without a context, it is a local pass on the owner."""
        if dist_autograd_ctx_id == -1:
            self.local_value().backward(retain_graph=retain_graph)  # type: ignore[attr-defined]
        else:
            rpc_sync(self.owner(), _backward, (self, dist_autograd_ctx_id, retain_graph))

    def __repr__(self) -> str:
        return f"RRef(owner={self._inner.owner()}, id={self._inner.id()})"


def wrap(inner: "native.Ref") -> RRef[Any]:
    ref: RRef[Any] = RRef.__new__(RRef)
    ref._inner = inner
    return ref


def remote(
    to: Worker,
    func: Callable[..., Any],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = -1.0,
) -> RRef[Any]:
    agent = current()
    message = encode_call(func, args, kwargs)
    return wrap(agent.inner.remote(agent.number_of(to), message, call_timeout(timeout)))


class _Proxy:
    def __init__(self, ref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
        self.__parts = ref, call, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        ref, call, timeout = self.__parts

        def method(*args: Any, **kwargs: Any) -> Any:
            # Nobody may ever fetch this result, so a misspelt name must fail now, as in PyTorch.
            if call is remote and name not in ref._known_methods:
                rpc_sync(ref.owner(), _check_method, (ref, name), timeout=timeout)
                ref._known_methods |= {name}
            return call(ref.owner(), _call_method, (ref, name, args, kwargs), timeout=timeout)

        return method


@trusted
def _check_method(ref: RRef[Any], name: str) -> None:
    value = ref.local_value()
    current().decoder.check_method(value, name)
    getattr(value, name)


@trusted
def _call_method(ref: RRef[Any], name: str, args: Any, kwargs: Any) -> Any:
    value = ref.local_value()
    current().decoder.check_method(value, name)
    return run(getattr(value, name), args, kwargs)


@trusted
def _backward(ref: RRef[Any], context: int, retain_graph: bool) -> None:
    current().inner.backward(context, [ref.local_value()], retain_graph)


trusted(WorkerInfo)
