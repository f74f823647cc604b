"""Wrappers for the CUDA driver calls that inference needs."""

from __future__ import annotations

import ctypes
import uuid
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from autotune.errors import Status, TuneError, classify_error
from autotune.model.tensors import Array

DEVICE_ATTRIBUTE = driver.CUdevice_attribute


def call_driver(function: Any, *arguments: Any) -> Any:
    """Returns the first result after the status, if any. Raises RouteError if the call fails."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise classify_error(Status.CRASH, f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


@cache
def count_devices() -> int:
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise TuneError(
            "There is no GPU: the NVIDIA driver is not installed. See --doctor."
        ) from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TuneError(f"There is no GPU: cuInit returned {status.name}. See --doctor.")
    return int(call_driver(driver.cuDeviceGetCount))


class Device:
    def __init__(self, index: int) -> None:
        if index >= count_devices():
            raise TuneError(
                f"There is no GPU {index}: CUDA reports {count_devices()}, indexed from 0."
            )
        self._handle = call_driver(driver.cuDeviceGet, index)
        self._context = None

    def make_current(self) -> None:
        """Binds the device's primary context to the calling thread. TensorRT uses it too."""
        self._context = self._context or call_driver(driver.cuDevicePrimaryCtxRetain, self._handle)
        call_driver(driver.cuCtxSetCurrent, self._context)

    def get_attribute(self, name: str) -> int:
        attribute = getattr(DEVICE_ATTRIBUTE, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call_driver(driver.cuDeviceGetAttribute, attribute, self._handle))

    @property
    def name(self) -> str:
        return str(call_driver(driver.cuDeviceGetName, 256, self._handle).split(b"\0")[0].decode())

    @property
    def uuid(self) -> str:
        device_uuid = call_driver(driver.cuDeviceGetUuid, self._handle)
        return f"GPU-{uuid.UUID(bytes=bytes(device_uuid.bytes))}"


class Stream:
    def __init__(self) -> None:
        self.handle = call_driver(
            driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        )

    def __int__(self) -> int:
        return int(self.handle)

    def wait_until_idle(self) -> None:
        call_driver(driver.cuStreamSynchronize, self.handle)


class Buffer:
    """Device memory whose capacity only grows, with an optional pinned host copy."""

    def __init__(self, managed: bool = False) -> None:
        self.address = self.size = 0
        self._is_managed = managed
        self._capacity = self._host_address = 0

    def set_size(self, size: int) -> None:
        """Sets the size in bytes. Above the capacity, it reallocates and loses the contents."""
        self.size = size
        if size > self._capacity or not self.address:
            for free, address in (
                (driver.cuMemFree, self.address),
                (driver.cuMemFreeHost, self._host_address),
            ):
                if address:
                    call_driver(free, address)
            self._capacity, self._host_address = max(size, 256), 0
            if self._is_managed:
                attach_flags = driver.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
                self.address = int(
                    call_driver(driver.cuMemAllocManaged, self._capacity, attach_flags)
                )
            else:
                self.address = int(call_driver(driver.cuMemAlloc, self._capacity))

    def write_array(self, data: Array, stream: Stream) -> None:
        self.set_size(data.nbytes)
        call_driver(
            driver.cuMemcpyHtoDAsync, self.address, data.ctypes.data, data.nbytes, stream.handle
        )
        stream.wait_until_idle()

    def fill_with_nan(self, stream: Stream) -> None:
        """Sets all bits, which is NaN in every floating-point type."""
        call_driver(driver.cuMemsetD8Async, self.address, 0xFF, self.size, stream.handle)

    def prepare_host_copy(self, stream: Stream) -> None:
        """Fills the pinned host copy, so that `copy_to_device` preserves the contents."""
        self._host_address = self._host_address or int(
            call_driver(driver.cuMemHostAlloc, self._capacity, 0)
        )
        self.copy_to_host(stream)
        stream.wait_until_idle()

    def copy_to_device(self, stream: Stream) -> None:
        call_driver(
            driver.cuMemcpyHtoDAsync, self.address, self._host_address, self.size, stream.handle
        )

    def copy_to_host(self, stream: Stream) -> None:
        call_driver(
            driver.cuMemcpyDtoHAsync, self._host_address, self.address, self.size, stream.handle
        )


def read_device_memory(address: int, size: int, stream: int) -> Array:
    """Returns `size` bytes at the device `address`, after the work queued on `stream` completes."""
    data = np.empty(size, np.uint8)
    call_driver(driver.cuMemcpyDtoHAsync, data.ctypes.data, address, size, stream)
    call_driver(driver.cuStreamSynchronize, stream)
    return data


def get_address(pointer: Any) -> int:
    """Returns `pointer` as an integer. The bindings pass some addresses as a PyCapsule."""
    if isinstance(pointer, int):
        return pointer
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return int(get_pointer(pointer, None))
