// Written by restride. Each operator checks its arguments, and makes a view of its input to copy from.

#include "restride_ops.h"

#include <c10/util/overflows.h>

#include <algorithm>
#include <cstring>

#include "restride_checks.h"

namespace restride::native {
namespace {

// From this length on, an input's row of cat is worth a call of memcpy.
constexpr int64_t kLongRowBytes = 256;
// A padded result of this size is sooner filled whole than edge by edge.
constexpr int64_t kSmallBytes = 2048;
// repeat doubles its first block up to this size, which stays in L1, and then copies that.
constexpr int64_t kRepeatedBytes = 8 << 10;

// Splits (..., C * r * r, H, W) and (..., C, H * r, W * r) into the same dims: (..., C, r, r, H, W).
void match_pixels(View& deep, View& wide, int64_t factor) {
  const int channels = deep.rank - 3;
  deep.split(channels, factor);
  deep.split(channels, factor);
  wide.split(channels + 2, factor);
  wide.split(channels + 1, factor);
  const View::Dim across = wide.remove(channels + 4), down = wide.remove(channels + 2);
  wide.insert(channels + 1, across);
  wide.insert(channels + 1, down);
}

// From channels to height and width if `widens`, and otherwise back.
Tensor& shuffle_pixels(Context& context, const Tensor& in, int64_t factor, bool widens, Tensor& out) {
  REQUIRE_ALIKE();
  View from(in), shape(from);
  REQUIRE(from.rank >= 3 && 0 < factor && factor <= INT32_MAX, "there must be 3 dims, and a positive factor");
  View::Dim* const last = shape.dims + shape.rank - 3;
  int64_t &channels = last[0].extent, &height = last[1].extent, &width = last[2].extent;
  if (widens) {
    REQUIRE(channels % (factor * factor) == 0, "the factor's square must divide the channels");
    channels /= factor * factor;
    height *= factor;
    width *= factor;
  } else {
    REQUIRE(height % factor == 0 && width % factor == 0, "the factor must divide the height and width");
    REQUIRE(channels <= INT32_MAX / (factor * factor), "the result has too many channels");
    channels *= factor * factor;
    height /= factor;
    width /= factor;
  }
  REQUIRE_RESIZED(shape);
  if (from.empty()) return out;
  View to(out);
  match_pixels(widens ? from : to, widens ? to : from, factor);
  copy(context, from, to);
  return out;
}

template <typename To, typename From>
bool store_if_it_fits(From value, void* element) {
  if (!std::is_same_v<To, bool> && c10::overflows<To, From>(value)) return false;
  const To converted = static_cast<To>(value);
  std::memcpy(element, &converted, sizeof converted);
  return true;
}

bool store_scalar(Context& context, const Scalar& value, ScalarType dtype, void* element) {
  bool fits = false;
  ET_SWITCH_REALHBBF16_TYPES(dtype, context, "constant_pad_nd.out", To, [&] {
    fits = value.isFloatingPoint() ? store_if_it_fits<To>(value.to<double>(), element)
                                   : store_if_it_fits<To>(value.to<int64_t>(), element);
  });
  return fits;
}

// Whether `copy` can fill a tensor of one dtype from a tensor of the other.
bool converts(ScalarType from, ScalarType to) {
  return from == to || (executorch::runtime::isRealHBBF16Type(from) && executorch::runtime::isRealHBBF16Type(to));
}

// The same, for a join, which only promotes.
bool promotes(ScalarType from, ScalarType to) {
  return from == to || (converts(from, to) && executorch::runtime::canCast(from, to));
}

// Whether an input of cat agrees with the result in all but `joined`.
bool joins(const Tensor& input, const View& result, int64_t joined) {
  if (input.dim() != result.rank) return false;
  for (int dim = 0; dim < result.rank; dim++) {
    if (dim != joined && input.size(dim) != result.dims[dim].extent) return false;
  }
  return true;
}

// Whether each part has the dtype and dim order of the whole, so that its rows are runs of the whole's bytes.
bool lie_alike(ArrayRef<Tensor> parts, const Tensor& whole) {
  const auto order = whole.dim_order();
  for (const Tensor& part : parts) {
    if (part.numel() == 0) continue;
    if (part.scalar_type() != whole.scalar_type()) return false;
    const auto own = part.dim_order();
    for (size_t at = 0; at < order.size(); at++) {
      if (own[at] != order[at]) return false;
    }
  }
  return true;
}

enum class Direction { kJoin, kSplit };

// Each row of `whole` is a row of each part in turn, and `row_bytes` gives a part's share. The rows are taken a few at
// a time, so that a cache line which two parts share is fetched once.
template <Direction direction, typename RowBytes>
void interleave_rows(const View& whole, int64_t dim, ArrayRef<Tensor> parts, RowBytes row_bytes) {
  const int64_t pitch = whole.dims[dim].extent * whole.dims[dim].stride;
  int64_t rows = 1;
  for (int at = 0; at < whole.rank; at++) {
    if (at != dim && whole.dims[at].stride >= pitch) rows *= whole.dims[at].extent;
  }
  const int64_t turn = rows * pitch <= kTurnBytes ? rows : std::max(kFewRows, kTurnBytes / pitch);
  for (int64_t first = 0; first < rows; first += turn) {
    const int64_t count = std::min(turn, rows - first);
    char* shared = whole.data + first * pitch;
    for (const Tensor& part : parts) {
      const int64_t length = row_bytes(part);
      char* const own = part.mutable_data_ptr<char>() + first * length;
      with_run_copier(length, [=](auto copy_row) {
        for (int64_t row = 0; row < count; row++) {
          if (direction == Direction::kJoin) copy_row(shared + row * pitch, own + row * length);
          if (direction == Direction::kSplit) copy_row(own + row * length, shared + row * pitch);
        }
      });
      shared += length;
    }
  }
}

// A tensor's dim that lies `at` places from the outermost in memory.
int dim_in_memory(const Tensor& tensor, int at) {
  return tensor.dim_order().data() ? tensor.dim_order()[at] : at;
}

enum class Edge { kReflect, kReplicate };

// A dim of a padded result. The input's `extent` items begin `before` into it.
struct PaddedDim {
  int64_t before, extent, padded, source, destination;
};

// The dims are in the result's order in memory, and the innermost steps through the runs that `copy_run` copies.
template <typename CopyRun>
void pad_dims(const char* from, char* to, const PaddedDim* dims, int count, Edge edge, CopyRun copy_run) {
  const int64_t run = copy_run.nbytes;
  // Outside the input, each step leads one item back into it, or nowhere.
  const int64_t mirror = edge == Edge::kReflect;
  const PaddedDim outer = count > 1 ? dims[0] : PaddedDim{0, 1, 1, 0, 0}, row = dims[count - 1];
  const int64_t start = std::clamp<int64_t>(row.before, 0, row.padded), back = mirror * row.source;
  const int64_t stop = std::clamp<int64_t>(row.before + row.extent, 0, row.padded);
  const int64_t last_at = row.before + row.extent - 1, last = (row.extent - 1) * row.source;
  const bool whole = row.source == run && stop - start > kFewRows;
  for (int64_t step = 0; step < outer.padded; step++, to += outer.destination) {
    const int64_t item = step - outer.before, nearest = std::clamp<int64_t>(item, 0, outer.extent - 1);
    const char* const read = from + (nearest + mirror * (nearest - item)) * outer.source;
    if (count > 2) {
      pad_dims(read, to, dims + 1, count - 1, edge, copy_run);
      continue;
    }
    for (int64_t at = 0; at < start; at++) copy_run(to + at * run, read + (row.before - at) * back);
    if (whole) {
      std::memcpy(to + start * run, read + (start - row.before) * run, (stop - start) * run);
    } else {
      for (int64_t at = start; at < stop; at++) copy_run(to + at * run, read + (at - row.before) * row.source);
    }
    for (int64_t at = stop; at < row.padded; at++) copy_run(to + at * run, read + (last - (at - last_at) * back));
  }
}

// Pads the last `padded` dims with the input's own elements. A negative size cuts.
Tensor& pad_with_edges(Context& context, const Tensor& in, Integers pad, int padded, Edge edge, Tensor& out) {
  REQUIRE_ALIKE();
  View shape(in);
  const int rank = shape.rank;
  REQUIRE(pad.size() == 2 * static_cast<size_t>(padded), "pad must have two sizes for each padded dim");
  REQUIRE(rank == padded + 1 || rank == padded + 2, "the input must have one or two dims before the padded ones");
  for (int at = 0; at < padded; at++) {
    const int64_t before = pad[2 * at], after = pad[2 * at + 1];
    int64_t& extent = shape.dims[rank - 1 - at].extent;
    REQUIRE(std::min(before, after) >= -INT32_MAX && std::max(before, after) <= INT32_MAX, "a size is out of range");
    REQUIRE(edge != Edge::kReflect || std::max(before, after) < extent, "a reflection must be shorter than its dim");
    extent += before + after;
  }
  REQUIRE_RESIZED(shape);
  if (out.numel() == 0) return out;
  REQUIRE(in.numel() > 0, "an empty input has no edge to pad with");

  // From the innermost dim outwards. Those that are not padded, and lie alike on both sides, make one run of bytes.
  PaddedDim dims[kMaxRank];
  int first = kMaxRank;
  int64_t run = shape.itemsize, stride = run;
  for (int at = rank - 1; at >= 0; at--) {
    const int dim = dim_in_memory(out, at);
    const int64_t before = dim < rank - padded ? 0 : pad[2 * (rank - 1 - dim)], extent = in.sizes()[dim];
    const PaddedDim own = {before, extent, shape.dims[dim].extent, shape.dims[dim].stride, stride};
    stride *= own.padded;
    const bool kept = before == 0 && own.padded == extent;
    if (kept && first == kMaxRank && own.source == run) {
      run = stride;
    } else if (!kept || extent > 1) {
      dims[--first] = own;
    }
  }
  if (first == kMaxRank) dims[--first] = {0, 1, 1, run, run};
  with_element_copier(run, [&](auto copy_run) {
    pad_dims(shape.data, out.mutable_data_ptr<char>(), dims + first, kMaxRank - first, edge, copy_run);
  });
  return out;
}

// The macros return `out`, and the operator itself returns nothing.
ArrayRef<Tensor> split(Context& context, const Tensor& in, Integers sizes, int64_t dim, ArrayRef<Tensor> out) {
  REQUIRE_RANK(in);
  const View source(in);
  REQUIRE_DIM(dim, source.rank);
  REQUIRE(sizes.size() == out.size(), "there must be a size for each output");
  View piece(source);
  int64_t left = source.dims[dim].extent;
  for (size_t at = 0; at < sizes.size(); at++) {
    REQUIRE(0 <= sizes[at] && sizes[at] <= left, "the sizes must add up to the dim's, and none be negative");
    REQUIRE(converts(source.dtype, out[at].scalar_type()), "the input cannot be cast to an output's dtype");
    left -= piece.dims[dim].extent = sizes[at];
    REQUIRE(resize(out[at], piece), "an output cannot take its piece's shape");
  }
  REQUIRE(left == 0, "the sizes must add up to the dim's");
  if (in.numel() == 0) return out;

  const int64_t step = source.dims[dim].stride;
  if (lie_alike(out, in)) {
    interleave_rows<Direction::kSplit>(source, dim, out, [=](const Tensor& part) { return part.sizes()[dim] * step; });
    return out;
  }
  for (const Tensor& part : out) {
    piece.dims[dim].extent = part.size(dim);
    copy(context, piece, View(part));
    piece.data += part.size(dim) * step;
  }
  return out;
}

}  // namespace

Tensor& permute_copy_out(Context& context, const Tensor& in, Integers dims, Tensor& out) {
  REQUIRE_ALIKE();
  const View source(in);
  View view(source);
  REQUIRE(dims.size() == static_cast<size_t>(view.rank), "dims must name each dim of the input");
  uint32_t seen = 0;
  for (int at = 0; at < view.rank; at++) {
    int64_t dim = dims[at];
    REQUIRE_DIM(dim, view.rank);
    REQUIRE(!(seen >> dim & 1), "a dim is named twice");
    seen |= 1u << dim;
    view.dims[at] = source.dims[dim];
  }
  return copy_to(context, view, out);
}

Tensor& transpose_copy_int_out(Context& context, const Tensor& in, int64_t dim0, int64_t dim1, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  REQUIRE_DIM(dim0, std::max(view.rank, 1));
  REQUIRE_DIM(dim1, std::max(view.rank, 1));
  if (dim0 != dim1) std::swap(view.dims[dim0], view.dims[dim1]);
  return copy_to(context, view, out);
}

Tensor& t_copy_out(Context& context, const Tensor& in, Tensor& out) {
  REQUIRE(in.dim() <= 2, "the input must have at most 2 dims");
  return transpose_copy_int_out(context, in, 0, -1, out);
}

Tensor& select_copy_int_out(Context& context, const Tensor& in, int64_t dim, int64_t index, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  REQUIRE_DIM(dim, view.rank);
  REQUIRE(wrap(index, view.dims[dim].extent), "the index is out of range");
  view.narrow(dim, index, 1);
  view.remove(dim);
  return copy_to(context, view, out);
}

Tensor& slice_copy_Tensor_out(Context& context, const Tensor& in, int64_t dim, std::optional<int64_t> start,
                              std::optional<int64_t> end, int64_t step, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  REQUIRE_DIM(dim, view.rank);
  REQUIRE(step > 0, "the step must be positive");
  const int64_t extent = view.dims[dim].extent;
  const auto clamped = [extent](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + extent : at, 0, extent); };
  const int64_t first = clamped(start.value_or(0)), stop = clamped(end.value_or(extent));
  view.narrow(dim, first, stop > first ? (stop - first - 1) / step + 1 : 0, step);
  return copy_to(context, view, out);
}

Tensor& narrow_copy_out(Context& context, const Tensor& in, int64_t dim, int64_t start, int64_t length, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  REQUIRE_DIM(dim, view.rank);
  const int64_t extent = view.dims[dim].extent;
  if (start < 0) start += extent;
  REQUIRE(0 <= start && start <= extent && 0 <= length && length <= extent - start, "the range is not within the dim");
  view.narrow(dim, start, length);
  return copy_to(context, view, out);
}

Tensor& flip_out(Context& context, const Tensor& in, Integers dims, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  uint32_t seen = 0;
  for (int64_t dim : dims) {
    REQUIRE_DIM(dim, std::max(view.rank, 1));
    REQUIRE(!(seen >> dim & 1), "a dim is named twice");
    seen |= 1u << dim;
    if (view.rank) view.narrow(dim, view.dims[dim].extent - 1, view.dims[dim].extent, -1);
  }
  return copy_to(context, view, out);
}

Tensor& expand_copy_out(Context& context, const Tensor& in, Integers sizes, bool /*implicit*/, Tensor& out) {
  REQUIRE_ALIKE();
  View view(in);
  REQUIRE(static_cast<size_t>(view.rank) <= sizes.size() && sizes.size() <= kMaxRank, "sizes has the wrong length");
  const int added = static_cast<int>(sizes.size()) - view.rank;
  for (int dim = 0; dim < static_cast<int>(sizes.size()); dim++) {
    if (dim < added) {
      view.insert(dim, {sizes[dim], 0});
    } else if (sizes[dim] != -1 && sizes[dim] != view.dims[dim].extent) {
      REQUIRE(view.dims[dim].extent == 1, "only a dim of size 1 can be expanded");
      view.dims[dim] = {sizes[dim], 0};
    }
  }
  return copy_to(context, view, out);
}

Tensor& cat_out(Context& context, ArrayRef<Tensor> inputs, int64_t dim, Tensor& out) {
  REQUIRE(!inputs.empty(), "there must be an input");
  // torch passes over an input of shape (0,). Like the portable kernel, this accepts an empty input of any shape.
  const Tensor* model = nullptr;
  for (const Tensor& input : inputs) {
    REQUIRE_RANK(input);
    REQUIRE(promotes(input.scalar_type(), out.scalar_type()), "an input cannot be cast to out's dtype");
    const bool shapeless = input.dim() == 1 && input.numel() == 0;
    if (!shapeless && (!model || (model->numel() == 0 && input.numel() > 0))) model = &input;
  }
  if (!model) return copy_to(context, View(inputs[0]), out);

  View shape(*model);
  REQUIRE_DIM(dim, shape.rank);
  shape.dims[dim].extent = 0;
  for (const Tensor& input : inputs) {
    const bool joined = joins(input, shape, dim);
    REQUIRE(joined || input.numel() == 0, "the inputs must agree in every other dim");
    if (joined) shape.dims[dim].extent += input.size(dim);
  }
  REQUIRE_RESIZED(shape);
  const View result(out);
  if (result.empty()) return out;

  const int64_t step = result.dims[dim].stride, row_bytes = result.dims[dim].extent * step;
  const int64_t nbytes = out.numel() * result.itemsize;
  const bool long_rows = row_bytes >= kLongRowBytes * static_cast<int64_t>(inputs.size());
  if ((long_rows || nbytes <= kFewRows * row_bytes) && lie_alike(inputs, out)) {
    char* to = result.data;
    for (int64_t row = 0; to < result.data + nbytes; row++) {
      for (const Tensor& input : inputs) {
        if (input.numel() == 0) continue;
        const int64_t length = input.size(dim) * step;
        std::memcpy(to, static_cast<const char*>(input.const_data_ptr()) + row * length, length);
        to += length;
      }
    }
    return out;
  }

  int64_t origin[kMaxRank] = {};
  Turns turns(result, dim);
  do {
    origin[dim] = 0;
    for (const Tensor& input : inputs) {
      if (input.numel() == 0) continue;
      turns.place(context, View(input), origin);
      origin[dim] += input.size(dim);
    }
  } while (turns.next());
  return out;
}

Tensor& stack_out(Context& context, ArrayRef<Tensor> inputs, int64_t dim, Tensor& out) {
  REQUIRE(!inputs.empty(), "there must be an input");
  REQUIRE(inputs[0].dim() < kMaxRank, "the result has too many dims");
  View shape(inputs[0]);
  bool alike = in_c_order(out);
  for (const Tensor& input : inputs) {
    REQUIRE(promotes(input.scalar_type(), out.scalar_type()), "an input cannot be cast to out's dtype");
    REQUIRE(joins(input, shape, -1), "the inputs must have one shape");
    alike &= input.scalar_type() == out.scalar_type() && in_c_order(input);
  }
  REQUIRE_DIM(dim, shape.rank + 1);
  shape.insert(dim, {static_cast<int64_t>(inputs.size()), 0});
  REQUIRE_RESIZED(shape);
  if (out.numel() == 0) return out;

  View result(out);
  const int64_t step = result.dims[dim].stride;
  if (alike) {
    interleave_rows<Direction::kJoin>(result, dim, inputs, [=](const Tensor&) { return step; });
    return out;
  }
  result.remove(dim);
  for (const Tensor& input : inputs) {
    copy(context, View(input), result);
    result.data += step;
  }
  return out;
}

void split_with_sizes_copy_out(Context& context, const Tensor& in, Integers sizes, int64_t dim, ArrayRef<Tensor> out) {
  split(context, in, sizes, dim, out);
}

Tensor& repeat_out(Context& context, const Tensor& in, Integers repeats, Tensor& out) {
  REQUIRE_ALIKE();
  View source(in);
  const int64_t rank = repeats.size();
  REQUIRE(source.rank <= rank && rank <= kMaxRank, "repeats has the wrong length");
  while (source.rank < rank) source.insert(0, {1, 0});
  View shape(source);
  for (int dim = 0; dim < shape.rank; dim++) {
    REQUIRE(0 <= repeats[dim] && repeats[dim] <= INT32_MAX, "a count is out of range");
    shape.dims[dim].extent *= repeats[dim];
  }
  REQUIRE_RESIZED(shape);
  if (out.numel() == 0) return out;

  // Each dim becomes two: the repeats, and the input's own. The repeats that lie outside all of the input in memory are
  // copies of the result's first block, so they are left for last.
  View result(out);
  View::Dim read[2 * kMaxRank], written[2 * kMaxRank];
  int count = 0;
  int64_t block = result.itemsize;
  const auto add = [&](int64_t extent, int64_t from_stride, int64_t to_stride) {
    if (extent == 1) return;
    read[count] = {extent, from_stride};
    written[count++] = {extent, to_stride};
    block *= extent;
  };
  for (int at = 0; at < result.rank; at++) {
    const int dim = dim_in_memory(out, at);
    const View::Dim own = source.dims[dim];
    if (count > 0) add(repeats[dim], 0, own.extent * result.dims[dim].stride);
    add(own.extent, own.stride, result.dims[dim].stride);
  }
  // A few rows go one by one. More are a strided copy, but for the outer dims that a view has no room for.
  const bool packed = count > 0 && read[count - 1].stride == result.itemsize;
  const bool by_rows = packed && block <= kFewRows * read[count - 1].extent * result.itemsize;
  const int outer = by_rows ? count - 1 : std::max(count - RESTRIDE_COPY_MAX_RANK, 0);
  source.rank = result.rank = count - outer;
  char *const input = source.data, *const start = result.data;
  for (int dim = 0; dim < result.rank; dim++) {
    source.dims[dim] = read[outer + dim];
    result.dims[dim] = written[outer + dim];
  }
  Cursor in_source(read, outer), in_result(written, outer);
  do {
    source.data = input + in_source.offset;
    result.data = start + in_result.offset;
    if (by_rows) {
      std::memcpy(result.data, source.data, result.dims[0].extent * result.itemsize);
    } else {
      copy(context, source, result);
    }
    in_source.next();
    in_result.next();
  } while (in_result.offset != 0);

  const int64_t nbytes = out.numel() * result.itemsize;
  for (int64_t done = block; done < nbytes;) {
    if (block < kRepeatedBytes) block = done;
    const int64_t length = std::min(block, nbytes - done);
    std::memcpy(start + done, start, length);
    done += length;
  }
  return out;
}

Tensor& reflection_pad1d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 1, Edge::kReflect, out);
}

Tensor& reflection_pad2d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 2, Edge::kReflect, out);
}

Tensor& reflection_pad3d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 3, Edge::kReflect, out);
}

Tensor& replication_pad1d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 1, Edge::kReplicate, out);
}

Tensor& replication_pad2d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 2, Edge::kReplicate, out);
}

Tensor& replication_pad3d_out(Context& context, const Tensor& in, Integers pad, Tensor& out) {
  return pad_with_edges(context, in, pad, 3, Edge::kReplicate, out);
}

Tensor& constant_pad_nd_out(Context& context, const Tensor& in, Integers pad, const Scalar& value, Tensor& out) {
  REQUIRE_ALIKE();
  const View source(in);
  const int rank = source.rank;
  REQUIRE(pad.size() % 2 == 0 && pad.size() / 2 <= static_cast<size_t>(rank), "pad must have two sizes for each dim");

  View shape(source);
  int64_t origin[kMaxRank] = {};
  for (size_t at = 0; at < pad.size(); at += 2) {
    const int dim = rank - 1 - static_cast<int>(at / 2);
    const int64_t before = pad[at], after = pad[at + 1], extent = source.dims[dim].extent;
    REQUIRE(std::min(before, after) >= -extent && std::max(before, after) <= INT32_MAX, "a size is out of range");
    REQUIRE(extent + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0) >= 0, "more is cut than there is");
    origin[dim] = before;
    shape.dims[dim].extent += before + after;
  }
  REQUIRE_RESIZED(shape);
  int64_t element = 0;
  const bool grows = std::any_of(pad.begin(), pad.end(), [](int64_t size) { return size > 0; });
  REQUIRE(!grows || store_scalar(context, value, out.scalar_type(), &element), "the value does not fit the dtype");
  const View result(out);
  if (result.empty()) return out;
  if (rank == 0) return copy_to(context, source, out);

  if (out.numel() * result.itemsize <= kSmallBytes) {
    // The constant goes everywhere first, a word at a time.
    for (int64_t filled = result.itemsize; filled < 8; filled *= 2) {
      std::memcpy(reinterpret_cast<char*>(&element) + filled, &element, filled);
    }
    const int64_t nbytes = out.numel() * result.itemsize, whole = nbytes / 8 * 8;
    for (int64_t at = 0; at < whole; at += 8) std::memcpy(result.data + at, &element, 8);
    std::memcpy(result.data + whole, &element, nbytes - whole);
    if (!source.empty()) Turns(result, 0).place(context, source, origin);
    return out;
  }

  View constant(result);
  constant.data = reinterpret_cast<char*>(&element);
  int innermost = 0;
  for (int dim = 0; dim < rank; dim++) {
    constant.dims[dim].stride = 0;
    if (origin[dim] > 0 || origin[dim] + source.dims[dim].extent < result.dims[dim].extent) innermost = dim;
  }
  Turns turns(result, innermost);
  do {
    if (!source.empty()) turns.place(context, source, origin);
    // The edges along each dim reach as far as the input does in the dims before it, and all the way in the others.
    View edge(constant);
    int64_t corner[kMaxRank] = {};
    for (int dim = 0; dim <= innermost; dim++) {
      const int64_t end = origin[dim] + source.dims[dim].extent;
      edge.dims[dim].extent = origin[dim];
      if (origin[dim] > 0) turns.place(context, edge, corner);
      corner[dim] = end;
      edge.dims[dim].extent = result.dims[dim].extent - end;
      if (edge.dims[dim].extent > 0) turns.place(context, edge, corner);
      corner[dim] = origin[dim];
      edge.dims[dim].extent = source.dims[dim].extent;
    }
  } while (turns.next());
  return out;
}

Tensor& pixel_shuffle_out(Context& context, const Tensor& in, int64_t factor, Tensor& out) {
  return shuffle_pixels(context, in, factor, /*widens=*/true, out);
}

Tensor& pixel_unshuffle_out(Context& context, const Tensor& in, int64_t factor, Tensor& out) {
  return shuffle_pixels(context, in, factor, /*widens=*/false, out);
}

Tensor& dim_order_copy_out(Context& context, const Tensor& in, bool /*non_blocking*/,
                           std::optional<Integers> dim_order, Tensor& out) {
  REQUIRE_RANK(in);
  REQUIRE(converts(in.scalar_type(), out.scalar_type()), "the input cannot be cast to out's dtype");
  const auto order = out.dim_order(), kept = in.dim_order();
  const bool agrees = dim_order ? std::equal(order.begin(), order.end(), dim_order->begin(), dim_order->end())
                                : std::equal(order.begin(), order.end(), kept.begin(), kept.end());
  REQUIRE(agrees, "out must have the dim order that is asked for, or else the input's");
  return copy_to(context, View(in), out);
}

}  // namespace restride::native
