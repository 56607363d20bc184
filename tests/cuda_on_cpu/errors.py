"""CUDA's error codes, raised as the exceptions that CuPy raises for them."""

import enum


class Status(enum.IntEnum):
    """Values of cudaError_t. Those that the driver API also has are the same there."""

    SUCCESS = 0
    INVALID_VALUE = 1
    MEMORY_ALLOCATION = 2
    INSUFFICIENT_DRIVER = 35
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907


def runtime_error(status: Status) -> Exception:
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    return CUDARuntimeError(int(status))


def driver_error(status: Status, *, detail: str) -> Exception:
    from cupy_backends.cuda.api.driver import CUDADriverError

    # Its constructor would ask the missing driver for the message.
    error = CUDADriverError.__new__(CUDADriverError, f"CUDA_ERROR_{status.name}: {detail}")
    error.status = int(status)
    return error
