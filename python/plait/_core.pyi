from collections.abc import Iterable
from typing import Final, final

from plait._requests import Duration

BARRIER: Final[int]
BROADCAST: Final[int]
ALLREDUCE: Final[int]
REDUCE: Final[int]
ALLGATHER: Final[int]
GATHER: Final[int]
SCATTER: Final[int]
REDUCE_SCATTER: Final[int]
ALLTOALL: Final[int]
SEND: Final[int]
RECV: Final[int]

# The name, backend, options and timeout.
_Settings = tuple[str, str, str, Duration | None]
# A receive's source and number of elements. Other operations give None.
_Received = tuple[int, int] | None

def version() -> str: ...
def allocate(size: int, /) -> SharedMemory: ...
def create(
    settings: _Settings, rendezvous: str, rank: int | None, size: int | None, /
) -> Group: ...

@final
class SharedMemory:
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Request:
    def wait(self, patience: Duration, /) -> bool: ...
    def result(self) -> _Received: ...
    def set_timeout(self, timeout: Duration, /) -> None: ...

@final
class Group:
    def run(
        self,
        kind: int,
        input: object,
        output: object,
        timeout: Duration | None,
        op: str | None = None,
        scale: float | None = None,
        peer: int | None = None,
        tag: int | None = None,
        input_counts: Iterable[int] | None = None,
        input_offsets: Iterable[int] | None = None,
        output_counts: Iterable[int] | None = None,
        output_offsets: Iterable[int] | None = None,
        /,
    ) -> _Received: ...
    # Each call is a tuple of the arguments of `run`.
    def run_batch(self, *calls: tuple[object, ...]) -> _Received: ...
    def post_batch(self, *calls: tuple[object, ...]) -> list[Request]: ...
    def subgroup(self, settings: _Settings, ranks: Iterable[int], /) -> Group: ...
    def split(self, settings: _Settings, color: int | None, key: int, /) -> Group | None: ...
    def shrink(self, settings: _Settings, /) -> Group: ...
    def describe(self) -> tuple[int, int, str]: ...
    def lost_ranks(self) -> list[int]: ...
    def translate(self, rank: int, to: Group, /) -> int | None: ...
    def dump(self, directory: bytes | None, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def close(self) -> None: ...
    def closed(self) -> bool: ...
