"""Keeps the adapter's build out of a job's timeout.

Hosts that share no cache are ready at different times. So the ranks meet in the store before they
create a group, and a rank that is waiting for a build shows a heartbeat there.
"""

import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from plait._adapter.builder import LIMIT_SECONDS, say

# A machine that is compiling may be slow to send a heartbeat.
_HEARTBEAT_TIMEOUT_SECONDS = 10.0
# Anyone who can reach the store can send heartbeats, so they must not hold a job forever.
_MOST_EXTENSION_SECONDS = 2 * LIMIT_SECONDS
_MOST_RANKS_NAMED = 16
# A rank that is on another backend never comes, and the timeout is often half an hour.
_SECONDS_BEFORE_NOTICE = 30.0


def _absence(store: Store, size: int) -> str:
    missing = [str(rank) for rank in range(size) if not store.check([f"ready/{rank}"])]
    named = ", ".join(missing[:_MOST_RANKS_NAMED])
    if len(missing) > _MOST_RANKS_NAMED:
        named += f" and {len(missing) - _MOST_RANKS_NAMED} more"
    return (
        f"rank{'s' if len(missing) > 1 else ''} {named} of {size} did not join. "
        "Check that each was started, on Plait and not another backend, and see its output"
    )


def _timeout_error(store: Store, size: int, timeout: timedelta) -> dist.DistBackendError:
    return dist.DistBackendError(
        f"Plait timeout error: timed out after {timeout // timedelta(milliseconds=1)} ms: "
        + _absence(store, size)
    )


def meet(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    load: Callable[[Callable[[], object]], None],
) -> None:
    """Calls `load` with the heartbeat, and returns once every rank has.

    If the store was used before, or the ranks disagree about their numbers, it returns early and
    leaves the rest to the group's creation.
    """
    store = PrefixStore("plait_adapter", store)
    load(lambda: store.add("heartbeats", 1))
    store.set(f"ready/{rank}", "")
    ready = store.add("ready", 1)
    is_first = ready == 1
    heartbeats = store.add("heartbeats", 0)
    seconds = timeout.total_seconds()
    waited, last_heartbeat, pause = 0.0, 0.0, 0.0002
    while ready < size and not store.check(["over"]):
        silence = waited - last_heartbeat
        if silence >= (max(seconds, _HEARTBEAT_TIMEOUT_SECONDS) if last_heartbeat else seconds):
            raise _timeout_error(store, size, timeout)
        if silence >= _SECONDS_BEFORE_NOTICE and is_first:
            say(f"still waiting: {_absence(store, size)}")
            is_first = False
        # The clock is not read, so that time in which the job was suspended does not count.
        time.sleep(pause)
        waited += pause
        pause = min(pause * 1.125, 0.2)
        ready, earlier, heartbeats = store.add("ready", 0), heartbeats, store.add("heartbeats", 0)
        if heartbeats != earlier and waited < seconds + _MOST_EXTENSION_SECONDS:
            if rank == 0 and not last_heartbeat:
                say("waiting while other ranks build the PyTorch adapter")
            last_heartbeat = waited
    store.set("over", "")
