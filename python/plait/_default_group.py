"""Replaces PyTorch's default process group with one whose members have changed."""

from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store, _register_process_group
from torch.distributed import distributed_c10d as c10d

from plait._backend import backend_of
from plait._extension import native


class _NoStore(Store):
    """The first store may be gone. Plait's subgroups need none, and others must not hang."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise dist.DistStoreError(
            'a job that has healed has no store for another backend; make the group on "plait"'
        )

    set = get = add = compare_set = wait = check = delete_key = num_keys = _refuse

    def clone(self) -> "_NoStore":
        return self


# PyTorch keeps only the C++ half of a store alive.
_NO_STORE = _NoStore()


def abort_subgroups() -> None:
    """Other ranks may be waiting in one for this rank, which is about to shrink the default one."""
    for group in list(c10d._world.pg_map):
        if group is not dist.group.WORLD and (backend := backend_of(group)):
            backend.abort()


def replace_default_group(backend: "native.Backend") -> dist.ProcessGroup:
    """Destroys every group. The new one has the old one's name, devices and backend's name."""
    world = c10d._world
    old: Any = dist.group.WORLD
    name, devices = old.group_name, old._device_types
    shown, config = world.pg_map[old][0], world.pg_backend_config[old]
    dist.destroy_process_group()

    group = dist.ProcessGroup(_NO_STORE, backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    for device in devices:
        group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    if old.bound_device_id is not None:
        group.bound_device_id = old.bound_device_id
    group._set_group_name(name)
    group._set_group_desc("default_pg")
    _register_process_group(name, group)
    world.pg_map[group] = (shown, _NO_STORE)
    world.pg_names[group] = name
    world.pg_backend_config[group] = config
    world.pg_group_ranks[group] = {rank: rank for rank in range(backend.size())}
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg.update({"": [group], f"ptd:{name}": [group]})
    world.group_count = 1
    c10d._update_default_pg(group)
    return group
