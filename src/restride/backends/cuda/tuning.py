"""Every tuned constant of the CUDA kernels. They follow from the hardware's documented sizes, not from timings."""

THREADS = 256
# A thread's widest access, the least that the memory system moves, and a cache line, which a warp should fill.
VECTOR, SECTOR, LINE = 16, 32, 128

# Past this many blocks, each takes several pieces of work.
MAX_BLOCKS = 1 << 20
# Up to these, indices and offsets have 32 bits. An index plus the grid's stride, which may equal it, must still fit.
MAX_32_BIT_COUNT, MAX_32_BIT_SPAN = 1 << 29, (1 << 31) - 1

# What a thread loads before it stores. More hides more latency, and takes more registers.
BYTES_IN_FLIGHT, MAX_BOXES_PER_THREAD = 32, 4
# What one thread rearranges in its registers.
MAX_BOX_ELEMENTS, MAX_BOX_BYTES, MAX_BOX_ACCESSES = 128, 256, 64
# The longest stretch of the destination in a box. Shared memory must hold one for each thread.
MAX_RUN_BYTES = 128
# Dims up to this long, such as channels, go whole into a box. Longer ones are worth a tile.
SHORT_EXTENT = 8
# A dim that does not divide into boxes needs a second launch for its end. With fewer boxes, use smaller ones instead.
LEAST_BOXES_BEFORE_TAIL = 8

# Misaligned rows of this many units are realigned. In shorter ones the two ends are most of the work.
LONG_ROW = 64

# Shared memory for a tile. At this size it does not limit the number of resident threads. It can be no smaller:
# to pack bytes into words, each thread loads four vectors.
TILE_BYTES = 16 << 10
# An axis shorter than this would leave much of its last tile empty, so it takes in more dims.
LONG_AXIS = 512

# Scales and biases travel among the kernel's parameters, which hold 4 KB in all.
TABLE_BYTES = 2048

# A batch has no scales, so its table takes all of the 4 KB that its other parameters leave.
BATCH_TABLE_BYTES = 4064
# From this size on, a copy that a batch cannot move in whole vectors loses more there than a launch of its own costs.
OWN_LAUNCH_BYTES = 1 << 20
# Rows of a fill from this length on are worth three entries of the table: their aligned vectors, and their two ends.
LONG_FILL_BYTES = 1024

# An indexed item gets blocks of its own from this size on, where its last, partly idle block costs little.
OWN_BLOCKS_BYTES = 32 << 10
# The same for an item that needs a tile or realigned rows, which a block of many items cannot give it.
OWN_KERNEL_BYTES = 2 << 10
# Host data reaches the device in kernels' parameters, this much to a launch. Past this many launches the driver's own
# copy is quicker, though it may make the host wait.
UPLOAD_BYTES, MAX_UPLOAD_LAUNCHES = 4064, 8
# Each of the two pinned buffers for pageable memory. Larger ones need fewer Python calls, but the GPU waits longer for
# the first.
BUFFER_BYTES = 4 << 20
