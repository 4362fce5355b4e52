"""The training loop that outlives its ranks.

Before each step, the ranks ask in one allreduce whether a newcomer waits. Whenever the members
change, by a shrink, an admission or a join, all run `_synchronize`: those that are furthest on
send their state to the rest. A survivor that missed the end of a step is thus treated as a
newcomer is, and no part of a failed step is ever resumed.
"""

import dataclasses
import hashlib
import operator
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from plait import _stand_in, _wire
from plait._adapter.builder import say
from plait._backend import require_backend
from plait._default_group import abort_subgroups, replace_default_group
from plait._extension import native
from plait._ports import beside_pytorch
from plait._training_state import TrainingState

if TYPE_CHECKING:
    from plait.ddp import DistributedDataParallel

# As csrc/interpreter.cc words them. Any other error, such as a mismatch, would only come again.
_HEALABLE = re.compile(r"Plait (?:peer_lost|timeout|aborted) error(?: \([^)]*\))?: (.*)")
_MOST_FAILURES_WITHOUT_LOSS = 3
_PATIENCE = timedelta(milliseconds=50)
_UNSENDABLE = "plait.unsendable"  # Sent in place of the state, and followed by the reason.

# The default group as this process's loop left it.
_healed: dist.ProcessGroup | None = None


@dataclasses.dataclass
class Step:
    """One pass of the loop. `with step:` catches the failure of another rank."""

    number: int
    """The same on all ranks. A step that failed before the optimizer's update comes again."""
    rank: int
    size: int
    regrouped: bool
    """This is the first step on these members. Make data loaders and subgroups anew."""
    _on_error: Callable[[BaseException], bool] = dataclasses.field(repr=False)
    _was_entered: bool = dataclasses.field(default=False, repr=False)

    def __enter__(self) -> "Step":
        self._was_entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return error is not None and self._on_error(error)


class _Report(NamedTuple):
    """What a rank tells the others after a change of members."""

    number: int  # -1 if it has no state.
    updates: int  # Of optimizers, within that step.
    setup: int  # A digest of what it gave to heal.
    state: int  # A digest of all of its state but the tensors' contents.


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "little")


def _count(name: str, value: int, least: int) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} is {value}; give at least {least}")
    return operator.index(value)


def _default_rendezvous() -> str:
    """Jobs that no launcher tells apart must not all meet at one default port."""
    if c10d._default_pg_init_method == "env://" or "PLAIT_STORE_PORT" in os.environ:
        return "env://"
    raise ValueError(
        "the job did not meet by env://, so tell heal where newcomers find it: "
        'rendezvous="tcp://HOST:PORT" with a free port, or "file://PATH"'
    )


class Healer:
    def __init__(
        self,
        objects: Sequence[Any],
        models: list["DistributedDataParallel"],
        steps: int,
        start: int,
        min_size: int,
        rendezvous: str,
    ) -> None:
        self._state = TrainingState(objects, models)
        self._steps = _count("steps", steps, 0)
        self._number = _count("start", start, 0)
        self._min_size = _count("min_size", min_size, 1)
        self._backend = require_backend(None, '; ask for "plait"')
        if not models:
            raise TypeError("heal needs a plait.ddp.DistributedDataParallel among its arguments")
        if _healed is dist.group.WORLD:
            raise RuntimeError(
                "a job has one loop of heal, since a replacement begins at the first; "
                "take the epoch or the phase from step.number"
            )
        for model in models:
            if model.process_group not in (None, dist.group.WORLD):
                raise ValueError("heal takes only models on the default process group")
            model._replica().require_recoverable()
        self._rendezvous = rendezvous or _default_rendezvous()
        self._state.save()  # What cannot be sent must be refused now, and not at the first loss.
        self._setup = f"{self._state.describe()}; steps={steps}, min_size={min_size}"
        self._device = models[0].device
        self._has_state = not _stand_in.is_needed(dist.get_world_size(), is_default=True)
        self._updates = 0
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_synchronized = False
        self._failure: str | None = None
        self._failures_without_loss = 0
        self._news: str | None = None

    def run(self) -> Iterator[Step]:
        global _healed
        hook = register_optimizer_step_post_hook(self._on_update)
        try:
            self._enter()
            while True:
                regrouped = self._await_step()
                if self._number >= self._steps:
                    return
                rank, size = self._backend.rank(), self._backend.size()
                step = Step(self._number, rank, size, regrouped, self._on_error)
                yield step
                if not step._was_entered:
                    raise RuntimeError("put the body of heal's loop under `with step:`")
                if self._failure is None:
                    self._end_step()
        finally:
            hook.remove()
            _healed = dist.group.WORLD

    def _enter(self) -> None:
        with beside_pytorch():
            if self._has_state:
                native.listen(self._backend, self._rendezvous)
            else:
                self._adopt(native.join(self._backend, self._rendezvous))
                _stand_in.on_joined()

    def _on_update(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._updates += 1
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._state.require_given(optimizer)

    def _end_step(self) -> None:
        self._number += 1
        self._updates = self._failures_without_loss = 0

    def _on_error(self, error: BaseException) -> bool:
        """Returns whether a shrink may mend it."""
        # By its text, since a future or a hook may have changed its class.
        found = _HEALABLE.search(str(error)) if isinstance(error, RuntimeError) else None
        if found is None or self._failures_without_loss + 1 >= _MOST_FAILURES_WITHOUT_LOSS:
            return False
        self._failure = found[1]
        self._state.abandon_step()
        return True

    def _await_step(self) -> bool:
        """Returns once all ranks are at the same step, with whether they had to synchronize."""
        regrouped = False
        while True:
            if self._failure is not None:
                self._shrink()
            try:
                if not self._is_synchronized:
                    regrouped = True
                    self._synchronize()
                if not self._admit():
                    break
            except Exception as error:
                if not self._on_error(error):
                    # So that the others go on at once, however long this process takes to exit.
                    self._backend.shutdown()
                    raise
        if self._news is not None and self._backend.rank() == 0:
            size = self._backend.size()
            say(f"step {self._number} has {size} rank{'s' * (size > 1)}, since {self._news}")
        self._news = None
        return regrouped

    def _shrink(self) -> None:
        abort_subgroups()
        survivors = native.shrink(self._backend)
        has_lost = survivors.size() < self._backend.size()
        self._failures_without_loss = 0 if has_lost else self._failures_without_loss + 1
        self._news = "a rank was lost" if has_lost else self._failure
        self._failure = None
        self._adopt(survivors)

    def _adopt(self, backend: "native.Backend") -> None:
        self._backend = backend
        self._is_synchronized = False
        group = replace_default_group(backend)
        for model in self._state.models:
            model.process_group = group

    def _check_device(self) -> None:
        """A call on a device may return before it fails."""
        if self._device.type != "cpu" and (failure := self._backend.await_failure()):
            raise dist.DistBackendError(f"Plait aborted error: {failure}")

    def _read(self, tensor: torch.Tensor) -> list[Any]:
        self._check_device()
        return tensor.cpu().tolist()

    def _timeout_seconds(self) -> float:
        return self._backend.options._timeout.total_seconds()

    def _admit(self) -> bool:
        """Admits whoever waits, and returns whether anyone did. It waits for `min_size` ranks."""
        size = self._backend.size()
        began = time.monotonic()
        if size < self._min_size and self._backend.rank() == 0:
            say(
                f"step {self._number} waits for {self._min_size} ranks and has {size}, "
                f"for up to {self._timeout_seconds():g} s"
            )
        while True:
            # Rank 0 is the first to hear of a newcomer.
            waits = size < self._min_size and self._backend.rank() == 0
            waiting = native.waiting(self._backend, _PATIENCE if waits else timedelta())
            is_overdue = waits and time.monotonic() - began > self._timeout_seconds()
            flags = torch.tensor([waiting, is_overdue]).to(self._device)
            dist.all_reduce(flags, dist.ReduceOp.MAX)
            waiting, is_overdue = self._read(flags)
            if waiting and (grown := native.admit(self._backend)):
                self._adopt(grown)
                return True
            if size >= self._min_size:
                return False
            if is_overdue:
                raise TimeoutError(
                    f"the job has {size} of the {self._min_size} ranks that min_size asks for, and "
                    "no more came within the group's timeout"
                )

    def _save(self) -> _wire.Message:
        """A state that cannot be sent is no reason for its rank to stop. It sends the error."""
        try:
            return self._state.save()
        except Exception as error:
            return _wire.encode([("", _UNSENDABLE), ("", f"{type(error).__name__}: {error}")])

    def _gather(self, own: _Report) -> list[_Report]:
        tensor = torch.tensor(own).to(self._device)
        everyone = [torch.empty_like(tensor) for _ in range(self._backend.size())]
        dist.all_gather(everyone, tensor)
        return [_Report(*self._read(each)) for each in everyone]

    def _synchronize(self) -> None:
        rank = self._backend.rank()
        message = self._save() if self._has_state else _wire.encode([])
        number = self._number if self._has_state else -1
        own = _Report(number, self._updates, _digest(self._setup.encode()), _digest(message.text))
        reports = self._gather(own)
        best = max(reports, key=lambda each: (each.number, each.updates))
        if best.number < 0:
            raise RuntimeError(
                "every rank that had the training state is lost, and only newcomers are left; "
                "start the job again, from a checkpoint"
            )
        root = reports.index(best)
        if own.setup != best.setup:
            raise ValueError(
                f"this rank called heal otherwise than rank {root} did. It has: {self._setup}"
            )
        for model in self._state.models:
            model._replica().regroup(self._backend, root)

        senders = [each for each, report in enumerate(reports) if report == best]
        receivers = [each for each, report in enumerate(reports) if report != best]
        for turn, receiver in enumerate(receivers):
            sender = senders[turn % len(senders)]
            if rank == sender:
                _wire.send(message, receiver, self._device)
            elif rank == receiver:
                self._receive(sender)
        if best.updates != 0 and rank == 0:
            say(
                f"step {best.number} counts, since an optimizer had made its update; "
                "what follows the failed call in that step is skipped"
            )
        # A step counts once an optimizer has made its update, which must not be made twice.
        self._number, self._updates = best.number + (best.updates != 0), 0
        self._has_state = self._is_synchronized = True
        if newcomers := sum(each.number < 0 for each in reports):
            self._news = f"{newcomers} joined"

    def _receive(self, sender: int) -> None:
        """Loads nothing until all has come, so that the sender's death spoils no state here."""
        states = _wire.receive(sender, self._device, self._check_device)
        if isinstance(states[0], str) and states[0] == _UNSENDABLE:
            raise ValueError(f"rank {sender} cannot send the job's state: {states[1]}")
        self._state.load(states)
