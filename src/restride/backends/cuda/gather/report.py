"""Where kernels report an entry that is out of range. It is host memory, so checking it never waits for the GPU."""

import ctypes

from restride.backends.cuda import driver
from restride.backends.cuda.gather.kernels import REPORT_BYTES
from restride.caches import cached
from restride.jit.structs import WORD
from restride.plan.index import bad_entry_error


class Report:
    def __init__(self, gpu: driver.CudaDevice) -> None:
        address, self.on_device = gpu.allocate_pinned(REPORT_BYTES)
        self._words = (ctypes.c_int64 * 2).from_address(address)
        self._words[:] = [0, 0]
        # The address of a word that is 0 unless there is something to report.
        self.flag = address + WORD

    def raise_any(self, device: str) -> None:
        if extent := self._words[1]:
            entry, self._words[1] = self._words[0], 0
            raise bad_entry_error(entry, extent, device)


report_of = cached(Report)
