"""Lets a replacement get through `init_process_group`, though its job began long ago.

PyTorch's store may have died with the first rank 0, and the other ranks are training. So a
replacement meets nobody there. It gets a stand-in: a group with its rank and the job's size, but no
peers. `plait.ddp.heal` then joins the job.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

from torch._C._distributed_c10d import HashStore, Store
from torch.distributed import distributed_c10d as c10d

from plait._extension import native
from plait._store import require_env

_has_joined = False
_alone: "native.Backend | None" = None


def is_replacement() -> bool:
    """Whether this process replaces a rank, and has yet to join its job."""
    count = os.environ.get("PLAIT_RESTART_COUNT", "").strip() or "0"
    if not count.isdecimal():
        raise ValueError(f"PLAIT_RESTART_COUNT is {count!r}; give 0, or how many lives came before")
    return int(count) > 0 and not _has_joined


def is_needed(size: int, is_default: bool) -> bool:
    """A default group of one is no part of a larger job."""
    return is_replacement() and (size > 1 or not is_default)


def alone(stand_in: "native.Backend") -> "native.Backend":
    """A group of one, on which models are built, so that the job need not wait for that."""
    global _alone
    _alone = _alone or native.alone(stand_in)
    return _alone


def is_alone() -> bool:
    return _alone is not None


def on_joined() -> None:
    global _alone, _has_joined
    _alone, _has_joined = None, True


def _number(name: str, given: int, url: str) -> int:
    if given != -1:
        return given
    if in_url := parse_qs(urlparse(url).query).get(name):
        return int(in_url[0])
    return int(require_env(name.upper(), f"init_process_group was given no {name}"))


def skip_rendezvous() -> None:
    """Patches what `init_process_group` calls, since a program may have imported that already."""
    meet = vars(c10d)["rendezvous"]

    def rendezvous(
        url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
    ) -> Iterator[tuple[Store, int, int]]:
        # A group that will be reconfigured meets its members in the store.
        if is_replacement() and not sys._getframe(1).f_locals.get("enable_reconfigure"):
            size = _number("world_size", world_size, url)
            if is_needed(size, is_default=True):
                return iter([(HashStore(), _number("rank", rank, url), size)])
        return meet(url, rank, world_size, **kwargs)  # type: ignore[no-any-return]

    vars(c10d)["rendezvous"] = rendezvous
