// Runs a kernel's blocks one after another, with each thread as a coroutine that really stops at a barrier.
// The kernel calls `touch` before every access, which is where anything that a GPU would punish is caught.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { THREADS = 256, WARP = 32, BANKS = 32, STACK_BYTES = 64 << 10, SHARED_BYTES = 48 << 10, MAX_LOG = 1024 };
enum { RUNNABLE, WAITING, FINISHED };
enum { GLOBAL, SHARED, PARAMETER };
enum { SEVERAL = -1, SECTOR = 32, MAX_SECTORS = 1024 };

struct region { uint64_t start, stop, writable; };
struct shadow { uint64_t written_at, read_at; int writer, reader; };
struct logged { int site, offset, size; };
struct request { uint64_t sector; int site; };

// Set and read from Python.
char fault[256];
struct region regions[1024];
int64_t region_count, bank_conflicts, narrow_bytes, vector_bytes, loaded_sector_bytes, stored_sector_bytes;

char shared_memory[SHARED_BYTES] __attribute__((aligned(128)));
static char stacks[THREADS][STACK_BYTES] __attribute__((aligned(64)));
static ucontext_t scheduler, contexts[THREADS];
static int states[THREADS], barrier_sites[THREADS], log_lengths[THREADS];
static struct logged logs[THREADS][MAX_LOG];
static struct request requests[THREADS / WARP][MAX_SECTORS];
static int request_counts[THREADS / WARP];
static struct shadow shadows[SHARED_BYTES];
// An epoch lasts from one barrier to the next.
static uint64_t epoch, block_epoch;
static int thread, block, blocks;
static void (*kernel)(void **);
static void **parameters;

int thread_index(void) { return thread; }
int block_index(void) { return block; }
int block_count(void) { return blocks; }

uint64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint64_t both = (uint64_t)high << 32 | low;
  uint32_t result = 0;
  for (int place = 0; place < 4; place++) {
    int pick = selector >> 4 * place & 15;
    uint32_t byte = both >> 8 * (pick & 7) & 255;
    result |= (pick & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

// PTX's cvt.rn to a narrow float, from its definition. A code past `largest` becomes that, and a NaN is NVIDIA's.
static uint32_t narrow(float number, int bits, int mantissa_bits, int least_exponent, uint32_t largest) {
  if (isnan(number)) return (1u << (bits - 1)) - 1;
  int exponent = fabs(number) < ldexp(1, least_exponent) || isinf(number) ? least_exponent : ilogbf(number);
  double code = rint(ldexp(fabs(number), mantissa_bits - exponent)) + ldexp(exponent - least_exponent, mantissa_bits);
  return (uint32_t)fmin(code, largest) | (signbit(number) ? 1u << (bits - 1) : 0);
}

uint32_t to_bfloat16_pair(float high, float low) {
  return narrow(high, 16, 7, -126, 0x7F80) << 16 | narrow(low, 16, 7, -126, 0x7F80);
}

uint16_t to_e4m3_pair(float high, float low) { return narrow(high, 8, 3, -6, 0x7E) << 8 | narrow(low, 8, 3, -6, 0x7E); }

uint16_t to_e5m2_pair(float high, float low) { return narrow(high, 8, 2, -14, 0x7B) << 8 | narrow(low, 8, 2, -14, 0x7B); }

static void stop(int state) {
  states[thread] = state;
  swapcontext(&contexts[thread], &scheduler);
}

void barrier(int site) {
  barrier_sites[thread] = site;
  stop(WAITING);
}

void doze(int nanoseconds) { stop(RUNNABLE); }

static void fail(const char *what, uint64_t address, int size) {
  snprintf(fault, sizeof fault, "%s: %d bytes at %#lx, thread %d of block %d", what, size, address, thread, block);
  stop(FINISHED);
}

static void touch_shared(uint64_t offset, int size, int writes, int site) {
  if (offset > SHARED_BYTES - size) fail("outside shared memory", offset, size);
  for (struct shadow *byte = shadows + offset; byte < shadows + offset + size; byte++) {
    if (byte->written_at == epoch && byte->writer != thread) fail("race after a write", offset, size);
    if (writes) {
      if (byte->read_at == epoch && byte->reader != thread) fail("race after a read", offset, size);
      byte->written_at = epoch, byte->writer = thread;
    } else {
      if (byte->written_at < block_epoch) fail("shared memory read before it is written", offset, size);
      byte->reader = byte->read_at == epoch && byte->reader != thread ? SEVERAL : thread;
      byte->read_at = epoch;
    }
  }
  if (site && log_lengths[thread] < MAX_LOG) logs[thread][log_lengths[thread]++] = (struct logged){site, offset, size};
}

// A warp's loads share sectors through L1. Its stores are written through, so each instruction pays for its own.
static void count_sector(uint64_t address, int writes, int site) {
  struct request request = {address / SECTOR, writes ? site : 0}, *seen = requests[thread / WARP];
  int *count = request_counts + thread / WARP;
  for (int entry = *count - 1; entry >= 0; entry--)
    if (seen[entry].sector == request.sector && seen[entry].site == request.site) return;
  if (*count < MAX_SECTORS) seen[(*count)++] = request;
  *(writes ? &stored_sector_bytes : &loaded_sector_bytes) += SECTOR;
}

// `site` numbers the instruction, or is 0 for shared memory whose bank conflicts do not matter.
void touch(uint64_t address, int size, int alignment, int writes, int space, int site) {
  if (address % alignment) fail("misaligned", address, size);
  if (space == SHARED) return touch_shared(address - (uint64_t)shared_memory, size, writes, site);
  if (space == GLOBAL) {
    *(size == 16 ? &vector_bytes : &narrow_bytes) += size;
    count_sector(address, writes, site);
  }
  for (struct region *region = regions; region < regions + region_count; region++)
    if (address >= region->start && address + size <= region->stop && region->writable >= writes) return;
  fail(writes ? "store out of bounds" : "load out of bounds", address, size);
}

// Shared memory serves a warp's 4-byte accesses at once, half a warp's of 8 bytes, and a quarter's of 16.
static void count_conflicts(void) {
  for (int first = 0; first < THREADS; first += WARP / 4)
    for (int entry = 0; entry < log_lengths[first]; entry++) {
      struct logged model = logs[first][entry];
      int team = model.size <= 4 ? WARP : 4 * WARP / model.size, words[BANKS] = {0};
      if (first % team) continue;
      for (int member = first; member < first + team; member++) {
        if (entry >= log_lengths[member] || logs[member][entry].site != model.site) continue;
        int word = logs[member][entry].offset / 4;
        bank_conflicts += words[word % BANKS] && words[word % BANKS] != word + 1;
        words[word % BANKS] = word + 1;
      }
    }
  memset(log_lengths, 0, sizeof log_lengths);
}

static void run_thread(void) {
  kernel(parameters);
  states[thread] = FINISHED;
}

static void run_block(void) {
  static int is_set_up;
  for (int index = 0; index < THREADS; index++) {
    if (!is_set_up) getcontext(&contexts[index]);
    contexts[index].uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    contexts[index].uc_link = &scheduler;
    makecontext(&contexts[index], run_thread, 0);
    states[index] = RUNNABLE;
  }
  is_set_up = 1;
  for (block_epoch = ++epoch;;) {
    int counts[3] = {0};
    for (int turn = 0; turn < THREADS; turn++) {
      thread = epoch % 2 ? turn : THREADS - 1 - turn;
      if (states[thread] == RUNNABLE) swapcontext(&scheduler, &contexts[thread]);
      if (*fault) return;
      counts[states[thread]]++;
    }
    if (counts[RUNNABLE]) {
      usleep(200);
      continue;
    }
    count_conflicts();
    memset(request_counts, 0, sizeof request_counts);
    if (counts[FINISHED] == THREADS) return;
    for (int index = 0; index < THREADS; index++) {
      if (states[index] != WAITING || barrier_sites[index] != barrier_sites[0]) {
        snprintf(fault, sizeof fault, "the threads of block %d do not meet at one barrier", block);
        return;
      }
      states[index] = RUNNABLE;
    }
    epoch++;
  }
}

void run_grid(void (*entry)(void **), void **arguments, int count) {
  kernel = entry, parameters = arguments, blocks = count, *fault = 0;
  memset(log_lengths, 0, sizeof log_lengths);
  for (block = 0; block < blocks && !*fault; block++) run_block();
}
