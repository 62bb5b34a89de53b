// Written by restride.

#include "restride_views.h"

#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace restride {
namespace {

// A cast takes this many elements at a time, a count for which compilers use vectors at -O2.
constexpr int kCastLanes = 16;
// A cast that also reorders takes so many steps of its longer loop at a time that their lines stay in L1.
constexpr int64_t kCastSteps = 128;
// The least that a thread is given: enough bytes to repay waking it, and enough steps to fill a tile.
[[maybe_unused]] constexpr int64_t kThreadBytes = 128 << 10, kThreadSteps = 16;

// The most bytes that either side of one call may span. Tests lower it.
#ifndef RESTRIDE_SPAN_LIMIT
#define RESTRIDE_SPAN_LIMIT INT32_MAX
#endif

struct Loop {
  int64_t extent, source, destination;
};

void move(const char* from, char* to, int64_t itemsize, Loop* loops, int count) {
  int32_t dims[3 * RESTRIDE_COPY_MAX_RANK];
  int64_t span = itemsize, widest = 0;
  Loop* halved = nullptr;
  for (int at = 0; at < count; at++) {
    const Loop& loop = loops[at];
    const int64_t reach = (loop.extent - 1) * std::max(std::abs(loop.source), loop.destination);
    span += reach;
    if (reach > widest) {
      widest = reach;
      halved = &loops[at];
    }
    dims[3 * at] = static_cast<int32_t>(loop.extent);
    dims[3 * at + 1] = static_cast<int32_t>(loop.source);
    dims[3 * at + 2] = static_cast<int32_t>(loop.destination);
  }
  if (span <= RESTRIDE_SPAN_LIMIT) {
    restride_copy(from, to, static_cast<int32_t>(itemsize), dims, count);
    return;
  }
  // The kernels count in 32 bits.
  const int64_t extent = halved->extent, half = extent / 2;
  halved->extent = half;
  move(from, to, itemsize, loops, count);
  halved->extent = extent - half;
  move(from + half * halved->source, to + half * halved->destination, itemsize, loops, count);
  halved->extent = extent;
}

// With the runtime's threads, if it has them. They divide the outermost loop that is long enough.
void share(const char* from, char* to, int64_t itemsize, Loop* loops, int count) {
#ifdef ET_USE_THREADPOOL
  int64_t nbytes = itemsize;
  int divided = -1;
  for (int at = 0; at < count; at++) {
    nbytes *= loops[at].extent;
    if (loops[at].extent >= 2 * kThreadSteps) divided = at;
  }
  if (divided >= 0 && nbytes >= 2 * kThreadBytes) {
    const Loop whole = loops[divided];
    const int64_t grain = std::max(kThreadSteps, whole.extent / (nbytes / kThreadBytes));
    executorch::extension::parallel_for(0, whole.extent, grain, [&](int64_t start, int64_t stop) {
      Loop own[RESTRIDE_COPY_MAX_RANK];
      std::copy_n(loops, count, own);
      own[divided].extent = stop - start;
      move(from + start * whole.source, to + start * whole.destination, itemsize, own, count);
    });
    return;
  }
#endif
  move(from, to, itemsize, loops, count);
}

using CastLine = void (*)(const char* from, char* to, const Loop& line);

template <typename To, typename From>
To convert(From value) {
  // As torch does, so that a negative number wraps round.
  if constexpr (std::is_same_v<To, uint8_t> && !std::is_integral_v<From>) {
    return static_cast<To>(static_cast<int64_t>(value));
  } else {
    return static_cast<To>(value);
  }
}

template <typename From, typename To>
void cast_line(const char* from, char* to, const Loop& line) {
  // Compilers make no vectors of bool.
  using Read = std::conditional_t<std::is_same_v<From, bool>, uint8_t, From>;
  const int64_t from_step = line.source, to_step = line.destination;
  int64_t left = line.extent;
  if (from_step == sizeof(From) && to_step == sizeof(To)) {
    for (; left >= kCastLanes; left -= kCastLanes, from += kCastLanes * sizeof(From), to += kCastLanes * sizeof(To)) {
      To lanes[kCastLanes];
      for (int at = 0; at < kCastLanes; at++) lanes[at] = convert<To>(reinterpret_cast<const Read*>(from)[at]);
      std::memcpy(to, lanes, sizeof lanes);
    }
  }
  for (int64_t at = 0; at < left; at++) {
    const To element = convert<To>(*reinterpret_cast<const Read*>(from + at * from_step));
    std::memcpy(to + at * to_step, &element, sizeof element);
  }
}

// Takes the innermost loop `steps` at a time, each for all of the next loop.
void cast_tiles(CastLine line, const char* from, char* to, const Loop* loops, int count, int64_t steps) {
  const Loop outer = loops[count - 1];
  if (count > 2) {
    for (int64_t at = 0; at < outer.extent; at++) {
      cast_tiles(line, from + at * outer.source, to + at * outer.destination, loops, count - 1, steps);
    }
    return;
  }
  for (int64_t done = 0; done < loops[0].extent; done += steps) {
    const Loop part = {std::min(steps, loops[0].extent - done), loops[0].source, loops[0].destination};
    for (int64_t at = 0; at < outer.extent; at++) {
      line(from + done * part.source + at * outer.source, to + done * part.destination + at * outer.destination, part);
    }
  }
}

void cast(CastLine line, const View& from, const View& to, Loop* loops, int count) {
  int merged = 0;
  for (int at = 1; at < count; at++) {
    Loop& last = loops[merged];
    if (loops[at].source == last.extent * last.source && loops[at].destination == last.extent * last.destination) {
      last.extent *= loops[at].extent;
    } else {
      loops[++merged] = loops[at];
    }
  }
  if (merged == 0) return line(from.data, to.data, count ? loops[0] : Loop{1, 0, 0});
  count = merged + 1;
  const bool packed = loops[0].source == from.itemsize && loops[0].destination == to.itemsize;
  const int64_t length = loops[0].extent;
  if (packed && length >= kCastLanes) return cast_tiles(line, from.data, to.data, loops, count, length);
  // A tile has the innermost loop of each side, and its lines run along the longer of the two.
  const auto reads_closer = [](const Loop& one, const Loop& other) { return one.source < other.source; };
  std::swap(loops[1], *std::min_element(loops + 1, loops + count, reads_closer));
  if (loops[1].extent > loops[0].extent) std::swap(loops[0], loops[1]);
  cast_tiles(line, from.data, to.data, loops, count, kCastSteps);
}

// Null, with a failure in the context, unless both are plain numbers.
CastLine find_cast(KernelRuntimeContext& context, ScalarType from, ScalarType to) {
  CastLine found = nullptr;
  ET_SWITCH_REALHBBF16_TYPES(from, context, "restride::copy", From, [&] {
    ET_SWITCH_REALHBBF16_TYPES(to, context, "restride::copy", To, [&] { found = cast_line<From, To>; });
  });
  return found;
}

}  // namespace

bool View::empty() const {
  return std::any_of(dims, dims + rank, [](const Dim& dim) { return dim.extent == 0; });
}

void View::narrow(int dim, int64_t start, int64_t length, int64_t step) {
  dims[dim].extent = length;
  // An empty tensor may have no data, and a step that is never taken may be as large as int64_t holds.
  if (!empty()) data += start * dims[dim].stride;
  if (length > 1) dims[dim].stride *= step;
}

void View::insert(int dim, Dim inserted) {
  std::copy_backward(dims + dim, dims + rank, dims + rank + 1);
  dims[dim] = inserted;
  rank++;
}

View::Dim View::remove(int dim) {
  const Dim removed = dims[dim];
  std::copy(dims + dim + 1, dims + rank, dims + dim);
  rank--;
  return removed;
}

void View::split(int dim, int64_t inner) {
  insert(dim + 1, {inner, dims[dim].stride});
  dims[dim] = {dims[dim].extent / inner, dims[dim].stride * inner};
}

void copy(KernelRuntimeContext& context, const View& from, const View& to) {
  Loop loops[RESTRIDE_COPY_MAX_RANK];
  int count = 0;
  for (int dim = to.rank - 1; dim >= 0; dim--) {
    const Loop loop = {to.dims[dim].extent, from.dims[dim].stride, to.dims[dim].stride};
    if (loop.extent == 0) return;
    if (loop.extent == 1) continue;
    int at = count++;
    for (; at > 0 && loops[at - 1].destination > loop.destination; at--) loops[at] = loops[at - 1];
    loops[at] = loop;
  }
  if (from.dtype != to.dtype) {
    if (const CastLine line = find_cast(context, from.dtype, to.dtype)) cast(line, from, to, loops, count);
    return;
  }
  int first = 0;
  int64_t run = to.itemsize;
  while (first < count && loops[first].source == run && loops[first].destination == run) run *= loops[first++].extent;
  const Loop rows = first < count ? loops[first] : Loop{1, 0, 0};
  if (first + 1 < count || rows.extent > kFewRows) return share(from.data, to.data, to.itemsize, loops, count);
  for (int64_t row = 0; row < rows.extent; row++) {
    std::memcpy(to.data + row * rows.destination, from.data + row * rows.source, run);
  }
}

Turns::Turns(const View& result, int joined) : result_(result) {
  const View::Dim inner = result.dims[joined];
  if (inner.extent * inner.stride > kTurnBytes) return;
  for (int dim = 0; dim < result.rank; dim++) {
    const View::Dim outer = result.dims[dim];
    if (outer.extent > 1 && outer.extent * outer.stride > kTurnBytes) {
      cut_dims_[cuts_] = dim;
      starts_[cuts_] = 0;
      lengths_[cuts_++] = std::max<int64_t>(1, kTurnBytes / outer.stride);
    }
  }
}

bool Turns::next() {
  for (int cut = cuts_ - 1; cut >= 0; cut--) {
    starts_[cut] += lengths_[cut];
    if (starts_[cut] < result_.dims[cut_dims_[cut]].extent) return true;
    starts_[cut] = 0;
  }
  return false;
}

void Turns::place(KernelRuntimeContext& context, const View& part, const int64_t* origin) const {
  View from(part), to(result_);
  for (int dim = 0, cut = 0; dim < to.rank; dim++) {
    int64_t start = std::max<int64_t>(origin[dim], 0);
    int64_t stop = std::min(origin[dim] + from.dims[dim].extent, to.dims[dim].extent);
    if (cut < cuts_ && cut_dims_[cut] == dim) {
      start = std::max(start, starts_[cut]);
      stop = std::min(stop, starts_[cut] + lengths_[cut]);
      cut++;
    }
    if (start >= stop) return;
    from.data += (start - origin[dim]) * from.dims[dim].stride;
    to.data += start * to.dims[dim].stride;
    to.dims[dim].extent = stop - start;
  }
  copy(context, from, to);
}

}  // namespace restride
