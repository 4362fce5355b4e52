"""Makes PyTorch's process groups."""

import dataclasses
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from plait import _stand_in
from plait._errors import add_lost_ranks
from plait._extension import is_loaded, load_for_job, native

NAME = "plait"


@dataclasses.dataclass(frozen=True)
class Options:
    """For `pg_options`. What is left empty comes from the default group, or the environment."""

    backend: str = ""
    """A plugin's name or path."""
    options: str = ""
    """As `plait info` lists them: "key=value,key=value"."""

    # A device mesh reads this of any options.
    _timeout = None


def register() -> None:
    """Makes the backend known to torch.distributed. Importing this package does so."""
    if NAME in dist.Backend.backend_list:
        return
    # A vendor's device may get its name only after this.
    devices = ["cpu", torch._C._get_privateuse1_backend_name()]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type not in devices:
        devices.append(accelerator.type)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
    _keep_shrunk_groups_custom()


def plugin(group: dist.ProcessGroup | None = None) -> str:
    """The plugin that a group runs on, such as "shm"; for `auto`, that of its host tensors."""
    if not isinstance(group, (dist.ProcessGroup, int, type(None))):
        raise TypeError("plait.plugin takes a process group; for a plait.Group, use its .backend")
    return require_backend(group, ", and not on Plait").plugin


def require_backend(group: dist.ProcessGroup | None, otherwise: str) -> "native.Backend":
    """Of the group, or else the default one. `otherwise` ends the error for another backend."""
    if not dist.is_initialized():
        raise ValueError('there is no process group; call init_process_group("plait") first')
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError("the group is no process group, or this rank is not a member of it")
    backend = backend_of(group or dist.group.WORLD)
    if backend is None:
        raise ValueError(f"the process group runs on {dist.get_backend(group)}{otherwise}")
    return backend


def backend_of(group: dist.ProcessGroup | None) -> "native.Backend | None":
    # Asking about another backend's group must not build the adapter.
    if group is None or not is_loaded():
        return None
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, native.Backend):
            return backend
    return None


def share_stock_ddp_buckets() -> None:
    """Stock DDP then takes its buckets from the backend, in shared memory."""
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


def chosen_device(group: dist.ProcessGroup | None) -> int | None:
    if group is not None and group.bound_device_id is not None:
        return group.bound_device_id.index
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    is_started = getattr(torch.get_device_module(accelerator), "is_initialized", lambda: True)
    # Device 0 may just be the default of a program that has yet to choose.
    return (torch.accelerator.current_device_index() or None) if is_started() else None


def settings_for(
    name: str, options: Options, timeout: timedelta, device: int | None, inherits: bool = False
) -> "native.Settings":
    """`inherits` is for a subgroup, which takes what is left empty from its parent."""
    backend = options.backend
    if not inherits and not backend:
        backend = os.environ.get("PLAIT_BACKEND", "").strip() or "auto"
    # The group follows its first tensor's device. `device` is for a rank that has none to give.
    defaults = "lazy_device=on," + ("" if device is None else f"device={device},")
    has_accelerator = torch.accelerator.device_count() > 0
    return native.Settings(name, backend, defaults + options.options, timeout, has_accelerator)


def _create(request: Any, options: object) -> "native.Backend":
    if options is None:
        options = Options()
    if not isinstance(options, Options):
        raise TypeError(f"pg_options is a {type(options).__name__}; pass a plait.Options")
    ranks = list(request.global_ranks_in_group)
    place = request.store, request.group_rank, request.group_size
    reconfigurable = getattr(request, "enable_reconfigure", False)
    parent = backend_of(dist.group.WORLD) if ranks else None
    if parent is not None and not parent.has_group:
        parent = None
    stands_in = (
        parent is None
        and not reconfigurable
        and _stand_in.is_needed(request.group_size, is_default=not ranks)
    )
    meets_later = reconfigurable or stands_in
    if parent is None and not meets_later:
        load_for_job(*place, request.timeout)
    # These settings are the whole process's, and would reach PyTorch's own NCCL backend too.
    if torch.accelerator.device_count() == 0:
        share_stock_ddp_buckets()
        # PyTorch 2.16 would hold up the first error for a second, to write its flight recorder.
        os.environ.setdefault("TORCH_FR_DUMP_ON_TIMEOUT", "0")
    # Before 2.14, PyTorch does not show the group, and so not its `device_id` either.
    device = chosen_device(getattr(request, "process_group", None))
    if parent is not None:
        # PyTorch's names for a subgroup differ between ranks after use_local_synchronization.
        # With none, Plait tells subgroups apart by their members and order.
        settings = settings_for("", options, request.timeout, device, inherits=True)
        return parent.subgroup(ranks, settings, request.store)
    name = request.group_id if ranks else "world"
    settings = settings_for(name, options, request.timeout, device)
    settings.reconfigurable, settings.stands_in = reconfigurable, stands_in
    make = native.Backend.unconfigured if meets_later else native.Backend.create
    return make(*place, settings)


def _keep_shrunk_groups_custom() -> None:
    """shrink_group keeps a backend for only one device, and labels it as Gloo or NCCL.

    Stock DDP would then cast it, and crash.
    """
    finalize = c10d._finalize_shrunk_group

    def finalize_shrunk_group(*args: Any, **kwargs: Any) -> dist.ProcessGroup:
        devices = args[0]["process_group"]._device_types
        group = finalize(*args, **kwargs)
        if backend := backend_of(group):
            custom = dist.ProcessGroup.BackendType.CUSTOM
            for device in devices:
                group._register_backend(device, custom, backend)
            group._set_default_backend(custom)
        return group

    c10d._finalize_shrunk_group = finalize_shrunk_group


register()
add_lost_ranks()
_stand_in.skip_rendezvous()
