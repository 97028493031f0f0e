"""Define SHMEM's errors. Each is an `od.Error`, and some are also what shmem4py raises in their place."""

from opdock.plugin import ArgumentError, Error, Status


class JobError(Error, RuntimeError):
    """Another PE has failed or left, the PEs disagree, or all of them wait for each other."""

    code = Status.SHMEM_JOB_FAILED


class BadArgumentError(ArgumentError):
    code = Status.SHMEM_INVALID_PARAMETER


class NotAllocatedError(BadArgumentError, KeyError):
    __str__ = Exception.__str__  # a KeyError would show the message in quotes


class InvalidHandleError(BadArgumentError, RuntimeError):
    pass


class WrongTypeError(BadArgumentError, TypeError):
    pass
