"""How a shader tells the host of an entry that is out of range."""

import struct

from restride.backends.vulkan.device import VulkanDevice
from restride.caches import cached
from restride.plan.gather import bad_entry_error

# WGSL's struct `Report`: the extent of the indexed dim, or 0 if all is well, and the entry that is out of range.
_REPORT = struct.Struct("<Iq")


class Reports:
    """`is_due` is set when a shader that reads an unchecked index has been queued."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device, self.is_due = device, False
        self.buffer = device.wgpu.create_buffer(size=_REPORT.size, usage="STORAGE|COPY_SRC|COPY_DST")

    def raise_any(self) -> None:
        """Waits for the queue, if a report is due."""
        if self.is_due:
            queue, self.is_due = self._device.wgpu.queue, False
            extent, entry = _REPORT.unpack(queue.read_buffer(self.buffer))
            if extent:
                queue.write_buffer(self.buffer, 0, bytes(_REPORT.size))
                raise bad_entry_error(entry, extent, self._device.name)


@cached
def reports_of(device: VulkanDevice) -> Reports:
    return Reports(device)
