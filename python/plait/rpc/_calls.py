"""Making calls, and serving them."""

import copy
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from plait._extension import native
from plait.rpc._agent import Agent, WorkerInfo, call_timeout, current
from plait.rpc._pickling import Message, encode

Worker = WorkerInfo | str | int


def encode_call(func: object, args: object, kwargs: object) -> Message:
    if not callable(func):
        raise TypeError(f"function should be callable, but is {func!r}")
    if not isinstance(args, tuple | list | None):
        raise TypeError(f"args must be a tuple, but is a {type(args).__name__}")
    return encode((func, args or (), kwargs or {}))


def result_of(agent: Agent, pending: "native.Pending") -> Any:
    try:
        return agent.decoder.decode(*pending.wait())
    except native.RemoteError as remote:
        failure = remote.args
    # Outside the handler, or the exception would keep these frames, and the references in them.
    raise agent.decoder.exception(*failure)


def _copy_of(error: Exception) -> Exception:
    """A copy without the traceback."""
    try:
        return copy.copy(error)
    except Exception:
        # Its constructor does not take its own `args`.
        bare = type(error).__new__(type(error), *error.args)
        vars(bare).update(vars(error))
        return bare


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Future(torch.futures.Future[Any]):
    """The thread that waits for it decodes the reply itself, which saves a thread hop."""

    def __init__(self, agent: Agent, pending: "native.Pending") -> None:
        super().__init__()
        self._source: list[tuple[Agent, native.Pending]] = [(agent, pending)]
        self._claim = threading.Lock()
        self._has_callbacks = False
        pending.then(self._complete)

    def _complete(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            result = result_of(*self._source.pop())
        except Exception as error:
            self._fail(error)
        except BaseException:
            # The answer is gone, and a later wait must not hang.
            self._fail(RuntimeError("reading this call's answer was interrupted"))
            raise
        else:
            self.set_result(result)

    def _fail(self, error: Exception) -> None:
        # Frames that `error` holds would keep this future, where the collector cannot see.
        make = functools.partial(_copy_of, _copy_of(error))
        native.fail_future(self, _printable(repr(error)), make)

    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        self._has_callbacks = True
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._has_callbacks = True
        super().add_done_callback(callback)

    def wait(self) -> Any:
        for _, pending in self._source[:]:
            pending.await_done()
            # Callbacks must run on the agent's threads.
            if not self._has_callbacks:
                self._complete()
        return super().wait()


def rpc_sync(
    to: Worker,
    func: Callable[..., Any],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = -1.0,
) -> Any:
    agent = current()
    message = encode_call(func, args, kwargs)
    return result_of(agent, agent.inner.call(agent.number_of(to), message, call_timeout(timeout)))


def rpc_async(
    to: Worker,
    func: Callable[..., Any],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    timeout: float = -1.0,
) -> torch.futures.Future[Any]:
    agent = current()
    message = encode_call(func, args, kwargs)
    return Future(agent, agent.inner.call(agent.number_of(to), message, call_timeout(timeout)))


class AsyncResult:
    """Marks a result as a future of the real one."""

    def __init__(self, future: Any) -> None:
        if not isinstance(future, torch.Future):
            kind = type(future).__name__
            raise TypeError(f"an async_execution function must return a Future, not a {kind}")
        self.future = future


def run(func: Any, args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    return AsyncResult(result) if hasattr(func, "_wrapped_async_rpc_function") else result


def _fail(reply: "native.Reply", error: BaseException) -> None:
    text = f"{error!r}\n{''.join(traceback.format_exception(error))}"
    kind = f"{type(error).__module__} {type(error).__qualname__}"
    try:
        # As in PyTorch. The caller may never ask for the result.
        print(f"A remote call failed on this worker: {_printable(text)}", file=sys.stderr)
    finally:
        reply.fail(kind, _printable(text))


def _answer_when_done(future: Any, reply: "native.Reply") -> None:
    def answer(done: Any) -> None:
        try:
            reply.send(done.wait())
        except BaseException as error:
            _fail(reply, error)

    future.add_done_callback(answer)


def serve(
    data: bytes, tensors: list[torch.Tensor], refs: list["native.Ref"], reply: "native.Reply"
) -> None:
    try:
        result = run(*current().decoder.decode(data, tensors, refs))
        if type(result) is AsyncResult:
            _answer_when_done(result.future, reply)
        else:
            reply.send(result)
    except BaseException as error:
        _fail(reply, error)
