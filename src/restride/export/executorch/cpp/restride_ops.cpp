// Written by restride. Each operator checks its arguments, and makes a view of its input to copy from.

#include "restride_ops.h"

#include <c10/util/overflows.h>

#include <algorithm>
#include <cstring>

#include "restride_views.h"

#define REQUIRE(condition, message) ET_KERNEL_CHECK_MSG(context, condition, InvalidArgument, out, message)
#define REQUIRE_RANK(tensor) REQUIRE((tensor).dim() <= kMaxRank, "a tensor has too many dims")
#define REQUIRE_DIM(dim, rank) REQUIRE(wrap(dim, rank), "a dim is out of range")
#define REQUIRE_RESIZED(view) REQUIRE(resize(out, view), "out cannot take the result's shape")
#define REQUIRE_ALIKE() \
  REQUIRE_RANK(in);     \
  REQUIRE(in.scalar_type() == out.scalar_type(), "out must have the input's dtype")

namespace restride::native {
namespace {

constexpr int kMaxRank = RESTRIDE_COPY_MAX_RANK - 2;
// From this length on, an input's row of cat is worth a call of memcpy.
constexpr int64_t kLongRowBytes = 256;
// A padded result of this size is sooner filled whole than edge by edge.
constexpr int64_t kSmallBytes = 2048;

// Counts a negative index from the end, and says whether it is in range.
bool wrap(int64_t& index, int64_t extent) {
  if (index < 0) index += extent;
  return 0 <= index && index < extent;
}

bool resize(Tensor& out, const View& like) {
  executorch::aten::SizesType sizes[RESTRIDE_COPY_MAX_RANK];
  if (out.dim() != like.rank) return false;
  const auto before = out.sizes();
  bool changed = false;
  int64_t elements = 1;
  for (int dim = 0; dim < like.rank; dim++) {
    const int64_t extent = like.dims[dim].extent;
    if (extent < 0 || extent > INT32_MAX) return false;
    sizes[dim] = static_cast<executorch::aten::SizesType>(extent);
    changed |= sizes[dim] != before[dim];
  }
  if (!changed) return true;
  // A count that overflowed could pass for one that fits.
  for (int dim = 0; dim < like.rank; dim++) {
    if (sizes[dim] > 1 && elements > (INT64_MAX >> 5) / sizes[dim]) return false;
    elements *= sizes[dim];
  }
  const ArrayRef<executorch::aten::SizesType> shape(sizes, like.rank);
  return executorch::runtime::resize_tensor(out, shape) == executorch::runtime::Error::Ok;
}

Tensor& copy_to(Context& context, const View& view, Tensor& out) {
  REQUIRE_RESIZED(view);
  copy(context, view, View(out));
  return out;
}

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

// The dtypes between which `copy` casts.
bool is_number(ScalarType dtype) {
  return executorch::runtime::isRealHBBF16Type(dtype);
}

// Whether an input of cat agrees with the result in all but `joined`.
bool joins(const Tensor& input, const View& result, int64_t joined) {
  if (input.dim() != result.rank) return false;
  for (int dim = 0; dim < result.rank; dim++) {
    if (dim != joined && input.size(dim) != result.dims[dim].extent) return false;
  }
  return true;
}

// Whether each input is rows of out's dtype, which memcpy can take in turn.
bool lie_alike(ArrayRef<Tensor> inputs, const Tensor& out) {
  const auto order = out.dim_order();
  for (const Tensor& input : inputs) {
    if (input.numel() == 0) continue;
    if (input.scalar_type() != out.scalar_type()) return false;
    const auto own = input.dim_order();
    for (size_t at = 0; at < order.size(); at++) {
      if (own[at] != order[at]) return false;
    }
  }
  return true;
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
  // torch passes over an input of shape (0,). The portable kernel accepts an empty input of any shape, and so does this.
  const Tensor* model = nullptr;
  for (const Tensor& input : inputs) {
    REQUIRE_RANK(input);
    const bool castable = input.scalar_type() == out.scalar_type() ||
                          (is_number(input.scalar_type()) && is_number(out.scalar_type()) &&
                           executorch::runtime::canCast(input.scalar_type(), out.scalar_type()));
    REQUIRE(castable, "an input cannot be cast to out's dtype");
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

Tensor& constant_pad_nd_out(Context& context, const Tensor& in, Integers pad, const Scalar& value, Tensor& out) {
  REQUIRE_ALIKE();
  const View source(in);
  const int rank = source.rank;
  REQUIRE(pad.size() % 2 == 0 && pad.size() / 2 <= static_cast<size_t>(rank), "pad must have two sizes for each dim");
  int64_t element = 0;
  const bool grows = std::any_of(pad.begin(), pad.end(), [](int64_t size) { return size > 0; });
  REQUIRE(!grows || store_scalar(context, value, out.scalar_type(), &element), "the value does not fit the dtype");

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
  const auto order = out.dim_order(), kept = in.dim_order();
  const bool agrees = dim_order ? std::equal(order.begin(), order.end(), dim_order->begin(), dim_order->end())
                                : std::equal(order.begin(), order.end(), kept.begin(), kept.end());
  REQUIRE(agrees, "out must have the dim order that is asked for, or else the input's");
  return copy_to(context, View(in), out);
}

}  // namespace restride::native
