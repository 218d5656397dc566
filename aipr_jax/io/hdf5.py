"""Writing HDF5 and netCDF-4 files. HDF5 crashes the process if a write fails, so it is never told."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aipr_jax.io.atomic import replacing


class _Stream(io.FileIO):
    failure: OSError | None = None

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        size = len(left)
        with self._noting():
            while left:
                left = left[super().write(left) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._noting():
            super().truncate(size)
        return size or 0


@contextlib.contextmanager
def hdf5_stream(path: Path) -> Iterator[io.FileIO]:
    """`replacing`, as an open file for h5py or h5netcdf. A full disk is an error once they have closed it."""
    with replacing(path) as partial, _Stream(partial, "w+") as stream:
        try:
            yield stream
        finally:
            if stream.failure:
                raise stream.failure
