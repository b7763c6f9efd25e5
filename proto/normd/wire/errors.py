"""normd's errors, each with the gRPC status that carries it."""


class NormdError(Exception):
    """The base of every error that normd raises."""

    status = "INTERNAL"


class InvalidArgumentError(NormdError, ValueError):
    """The call is wrong, or is past a limit. Sending it again does not help."""

    status = "INVALID_ARGUMENT"


class OverloadedError(NormdError):
    """The server has no room for the call now."""

    status = "RESOURCE_EXHAUSTED"


class DeadlineExceededError(NormdError, TimeoutError):
    """The call's time ran out."""

    status = "DEADLINE_EXCEEDED"


class UnavailableError(NormdError):
    """The server or the device cannot be reached."""

    status = "UNAVAILABLE"


class UnauthenticatedError(NormdError):
    """The server does not accept the caller's credentials."""

    status = "UNAUTHENTICATED"


class CancelledError(NormdError):
    """The call was given up before it was answered."""

    status = "CANCELLED"


BY_STATUS = {"INTERNAL": NormdError} | {error.status: error for error in NormdError.__subclasses__()}
