"""An exception for each way in which a call of a `Group` can fail."""


class Error(RuntimeError):
    """The base of the errors of `Group` and `Request`."""


class InvalidError(Error, ValueError):
    """Bad input. Nothing was started, and the group is still usable."""


class UnsupportedError(Error):
    """The call needs something that the backend lacks. The group is still usable."""


class NotFoundError(Error):
    """There is no such backend."""


class UnavailableError(Error):
    """The backend cannot load, or cannot run on this machine."""


class NotMemberError(Error):
    """This rank is not in that group."""


class TruncatedError(Error):
    """The message was longer than the array that received it."""


class MismatchError(Error):
    """The ranks disagree about a call or a setting."""


class TimedOutError(Error, TimeoutError):
    """A rank did not call or respond in time."""


class PeerLostError(Error):
    """A rank that the call needs has died or left."""


class AbortedError(Error):
    """A rank aborted the group, or this rank closed it during the call."""


class LimitError(Error):
    """Out of memory or another resource, or past a documented limit."""


class SystemFailureError(Error):
    """The operating system, a store or a backend failed."""


_BY_STATUS: dict[str, type[Error]] = {
    "invalid": InvalidError,
    "unsupported": UnsupportedError,
    "not_found": NotFoundError,
    "unavailable": UnavailableError,
    "not_member": NotMemberError,
    "truncated": TruncatedError,
    "mismatch": MismatchError,
    "timeout": TimedOutError,
    "peer_lost": PeerLostError,
    "aborted": AbortedError,
    "limit": LimitError,
    "system": SystemFailureError,
}

# So that a traceback shows the name to catch.
for _class in (Error, *_BY_STATUS.values()):
    _class.__module__ = "plait"


def error_for(status: str, message: bytes) -> Error:
    """What the extension raises."""
    return _BY_STATUS[status](message.decode(errors="backslashreplace"))
