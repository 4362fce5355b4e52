"""Python's values as messages. Tensors and references are sent outside the pickle."""

import builtins
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from plait._extension import native

Message = tuple[bytes, list[torch.Tensor], list["native.Ref"]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Name = tuple[str, str]

_trusted: list[object] = [complex, range, slice, torch.Size, torch.device]


def trusted(function: _Function) -> _Function:
    """Puts a function on every allow-list. It must run no code but what it is given."""
    _trusted.append(function)
    return function


class Reference:
    """The base of RRef, which the pickler recognizes."""

    _inner: "native.Ref"

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("an RRef can be pickled only as part of an RPC")


# Placeholders: _Unpickler.find_class replaces these three.
def _tensor(index: int) -> NoReturn:
    raise pickle.UnpicklingError("this pickle is part of an RPC")


def _reference(index: int) -> NoReturn:
    _tensor(index)


def _named(module: str, name: str) -> NoReturn:
    _tensor(0)


@trusted
def _parameter(data: torch.Tensor, requires_grad: bool, attributes: dict[str, Any]) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad)
    vars(parameter).update(attributes)
    return parameter


def _is_sent_out_of_band(tensor: torch.Tensor) -> bool:
    """Other tensors are pickled."""
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)


def _name_of(thing: Any) -> _Name:
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", "")
    # Such as torch.add, whose qualified name is that of a hidden class.
    if getattr(sys.modules.get(module or ""), name, None) is thing:
        return module or "", name
    return module or "", getattr(thing, "__qualname__", "")


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]
    refs: list["native.Ref"]
    # The ids of parameters that travel within a module or an optimizer, and so become its leaves.
    owned: set[int]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return NotImplemented
        if (kind is torch.Tensor or kind is nn.Parameter) and _is_sent_out_of_band(value):
            # Within a context, the gradient of a parameter that is sent alone comes back to it.
            if kind is nn.Parameter and (
                id(value) in self.owned or not (value.requires_grad and native.is_recording())
            ):
                return _parameter, (value.detach(), value.requires_grad, vars(value))
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        if kind is types.BuiltinFunctionType and value.__module__ == "torch":
            return _named, _name_of(value)
        if isinstance(value, Reference):
            self.refs.append(value._inner)
            return _reference, (len(self.refs) - 1,)
        if isinstance(value, nn.Module):
            self.owned.update(map(id, vars(value).get("_parameters", {}).values()))
        if isinstance(value, torch.optim.Optimizer):
            self.owned.update(id(each) for group in value.param_groups for each in group["params"])
        is_tracked = isinstance(value, torch.Tensor) and value.requires_grad
        if is_tracked and id(value) not in self.owned and native.is_recording():
            raise TypeError(
                f"RPC cannot carry the gradient of this {kind.__name__}, which is not a plain "
                "dense or sparse torch.Tensor; convert or detach it"
            )
        if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
            raise NotImplementedError("plait.rpc does not take TorchScript")
        return NotImplemented


def encode(value: object) -> Message:
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.tensors, pickler.refs, pickler.owned = [], [], set()
    pickler.dump(value)
    return file.getvalue(), pickler.tensors, pickler.refs


class _Unpickler(pickle.Unpickler):
    decoder: "Decoder"
    tensors: list[torch.Tensor]
    refs: list["native.Ref"]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            if name == "_tensor":
                return self.tensors.__getitem__
            # These must not hold the unpickler, or only the collector would free its references.
            if name == "_reference":
                return lambda index, refs=self.refs, wrap=self.decoder.wrap: wrap(refs[index])
            if name == "_named":
                return self.decoder.find
        return self.decoder.find(module, name)


class Decoder:
    def __init__(
        self, allow: Iterable[object] | None, wrap: Callable[["native.Ref"], Reference]
    ) -> None:
        self.wrap = wrap
        self._allowed: dict[_Name, object] | None = None
        if allow is not None:
            self._allowed = {_name_of(each): each for each in (*_trusted, *allow)}
            self._allowed |= {
                ("torch", name): each
                for name, each in vars(torch).items()
                if isinstance(each, torch.dtype)
            }

    def find(self, module: str, name: str) -> Any:
        if self._allowed is not None:
            if (module, name) not in self._allowed:
                raise pickle.UnpicklingError(f"{module}.{name} is not on this worker's allow-list")
            return self._allowed[module, name]
        # Even if it is there, since another thread may be halfway through it.
        __import__(module)
        found = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part)
        return found

    def check_method(self, value: object, name: str) -> None:
        if self._allowed is None:
            return
        method = getattr(type(value), name, None)
        if not any(method is each for each in self._allowed.values()):
            kind = type(value).__name__
            raise pickle.UnpicklingError(f"{kind}.{name} is not on this worker's allow-list")

    def decode(self, data: bytes, tensors: list[torch.Tensor], refs: list["native.Ref"]) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.decoder, unpickler.tensors, unpickler.refs = self, tensors, refs
        return unpickler.load()

    def exception(self, raw_kind: bytes, raw_text: bytes) -> Exception:
        """One of the remote type, if that is loaded and allowed here, and takes just a text."""
        kind, text = (each.decode(errors="replace") for each in (raw_kind, raw_text))
        module, _, name = kind.partition(" ")
        try:
            if module == "builtins":
                found = getattr(builtins, name)
            else:
                found = self.find(module, name) if module in sys.modules else None
            if isinstance(found, type) and issubclass(found, Exception):
                return found(text)
        except Exception:
            pass
        return RuntimeError(text)
