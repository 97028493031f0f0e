"""SHMEM's failures. Each is an `od.Error`, and some are also what shmem4py raises in their place."""

from opdock.plugin import ArgumentError, Error

INVALID_VALUE, NOT_INITIALISED, BOOTSTRAP, TIMEOUT, NO_ROOM, NOT_SUPPORTED = -2, -5, -6, -7, -8, -100


class JobError(Error, RuntimeError):
    """Another PE has failed or left, the PEs disagree, or all of them wait for each other."""

    code = -4


class BadArgumentError(ArgumentError):
    code = -1


class NotAllocatedError(BadArgumentError, KeyError):
    __str__ = Exception.__str__  # a KeyError would show the message in quotes


class InvalidHandleError(BadArgumentError, RuntimeError):
    pass


class WrongTypeError(BadArgumentError, TypeError):
    pass
