"""Makes Plait's process groups in place of those that a program asks for, under the same names."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# Not its names, since this may run within its `import torch`.
from plait import _backend
from plait._adapter.builder import say
from plait._translating import describe, translate

# Any other backend, such as "fake" or a program's own, does more than carry tensors.
_TRANSPORTS = ("gloo", "nccl", "mpi", "ucc", "xccl", "ccl", "plait")
_said: set[str] = set()


def _unsaid(things: list[str]) -> list[str]:
    new = [each for each in things if each not in _said]
    _said.update(new)
    return new


def _name_ignored(settings: list[str]) -> None:
    if new := _unsaid(settings):
        say(f"ignoring another backend's settings: {', '.join(new)}")


def _is_transport(name: str, devices: dict[str, str]) -> bool:
    defaults = [dist.Backend.default_device_backend_map.get(each) for each in devices]
    return name in _TRANSPORTS or name.startswith("nccl") or (name in defaults and name != "fake")


def _present_device(devices: dict[str, str]) -> str | None:
    """The accelerator, if the machine has one and it is among `devices`."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type not in devices:
        return None
    return accelerator.type if torch.accelerator.device_count() > 0 else None


def _show_as(group: dist.ProcessGroup, name: str, config: c10d.BackendConfig) -> None:
    """Makes `get_backend` and `get_backend_config` give what was asked for."""
    c10d._world.pg_map[group] = (name, c10d._world.pg_map[group][1])
    c10d._world.pg_backend_config[group] = str(config)
    # Before 2.14, PyTorch leaves this unset for "cuda:plait".
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    if name == "nccl" and not dist.is_nccl_available():
        # The profiler and PyTorch's error logging ask for this whenever they see that name.
        torch.cuda.nccl.version = lambda: (0, 0, 0)


def _as_asked(get_name: Callable[[Any], str]) -> Callable[[Any], str]:
    """Only Python gets the other name: PyTorch's C++ casts a backend to the class of its name."""

    def name(group: dist.ProcessGroup) -> str:
        config = c10d._world.pg_backend_config.get(group)
        if not config or _backend.backend_of(group) is None:
            return get_name(group)
        asked = dict(pair.split(":") for pair in config.split(","))
        shown = asked.get(_present_device(asked) or "cpu") or next(iter(asked.values()))
        return get_name(group) if shown == _backend.NAME else shown

    return name


def _announce(group: dist.ProcessGroup, names: list[str], has_nccl: bool) -> None:
    ranks = "1 rank" if group.size() == 1 else f"{group.size()} ranks"
    backend = _backend.backend_of(group)
    assert backend is not None
    plugin = backend.plugin
    if has_nccl and plugin != "nccl":
        plugin += " (and nccl, for CUDA tensors)"
    replaced = " and ".join(each for each in names if each != _backend.NAME)
    say(f"this job of {ranks} runs on {plugin}" + (replaced and f", in place of {replaced}"))


def _on_plait(make_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make_plait_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        name, rank = given["backend"], given["group_rank"]
        is_default = not given["global_ranks_in_group"]
        speaks = (rank if is_default else dist.get_rank()) == 0
        config = c10d.BackendConfig(name)
        asked = config.get_device_backend_map()
        names = list(dict.fromkeys(asked.values()))
        if not all(_is_transport(each, asked) for each in names):
            made = make_group(*args, **kwargs)
            if speaks and _unsaid([name]):
                say(f'groups that ask for "{name}" do not run on Plait')
            return made

        # As on NCCL, a group for an accelerator alone keeps its barriers and objects there.
        device = _present_device(asked)
        given["backend"] = f"{device}:plait" if device and "cpu" not in asked else _backend.NAME
        settings = translate(given.get("backend_options"), names, device == "cuda", is_default)
        given["backend_options"] = settings.options
        _backend.share_stock_ddp_buckets()
        group, store = make_group(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            _show_as(group, name, config)
        if speaks and is_default:
            _announce(group, names, settings.has_nccl)
        if speaks:
            _name_ignored(settings.ignored)
        return group, store

    return make_plait_group


def _naming_ignored_options(split: Callable[..., Any]) -> Callable[..., Any]:
    """A split stays on its parent's backend, and is the one group that is made in C++."""

    def split_group(parent: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("opts")
        is_foreign = getattr(options, "backend", _backend.NAME) != _backend.NAME
        if is_foreign and _backend.backend_of(parent) is not None and dist.get_rank() == 0:
            _name_ignored([describe(options)])
        return split(parent, *args, **kwargs)

    return split_group


def _with_store_for_mpi(init: Callable[..., None]) -> Callable[..., None]:
    """For "mpi" by itself, PyTorch opens no store and leaves the ranks to MPI."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if str(call.arguments.get("backend")).lower() != dist.Backend.MPI:
            return init(*args, **kwargs)
        call.arguments["backend"] = str(c10d.BackendConfig(dist.Backend.MPI))
        for prefix in ("PMI", "OMPI_COMM_WORLD"):
            if f"{prefix}_SIZE" in os.environ:
                call.arguments["rank"] = int(os.environ[f"{prefix}_RANK"])
                call.arguments["world_size"] = int(os.environ[f"{prefix}_SIZE"])
        init(*call.args, **call.kwargs)
        _show_as(c10d._get_default_group(), dist.Backend.MPI, c10d.BackendConfig(dist.Backend.MPI))

    return init_process_group


def replace_backends() -> None:
    # init_process_group, new_group and device meshes all call this.
    c10d._new_process_group_helper = _on_plait(c10d._new_process_group_helper)
    init = _with_store_for_mpi(c10d.init_process_group)
    dist.init_process_group = c10d.init_process_group = init
    for method, wrap in (
        ("name", _as_asked),
        ("_get_backend_name", _as_asked),
        ("split_group", _naming_ignored_options),
    ):
        setattr(dist.ProcessGroup, method, wrap(getattr(dist.ProcessGroup, method)))
