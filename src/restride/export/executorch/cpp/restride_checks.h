// Written by restride. The checks that the operators share. A failure goes to `context`, and returns `out`.

#pragma once

#include "restride_views.h"

#define REQUIRE(condition, message) ET_KERNEL_CHECK_MSG(context, condition, InvalidArgument, out, message)
#define REQUIRE_RANK(tensor) REQUIRE((tensor).dim() <= kMaxRank, "a tensor has too many dims")
#define REQUIRE_DIM(dim, rank) REQUIRE(wrap(dim, rank), "a dim is out of range")
#define REQUIRE_RESIZED(view) REQUIRE(resize(out, view), "out cannot take the result's shape")
#define REQUIRE_ALIKE() \
  REQUIRE_RANK(in);     \
  REQUIRE(in.scalar_type() == out.scalar_type(), "out must have the input's dtype")

namespace restride {

constexpr int kMaxRank = RESTRIDE_COPY_MAX_RANK - 2;

// Counts a negative index from the end, and says whether it is in range.
inline bool wrap(int64_t& index, int64_t extent) {
  if (index < 0) index += extent;
  return 0 <= index && index < extent;
}

inline bool resize(const Tensor& out, const View& like) {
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
  const executorch::aten::ArrayRef<executorch::aten::SizesType> shape(sizes, like.rank);
  return executorch::runtime::resize_tensor(out, shape) == executorch::runtime::Error::Ok;
}

inline Tensor& copy_to(KernelRuntimeContext& context, const View& view, Tensor& out) {
  REQUIRE_RESIZED(view);
  copy(context, view, View(out));
  return out;
}

inline bool in_c_order(const Tensor& tensor) {
  const auto order = tensor.dim_order();
  for (size_t at = 0; order.data() && at < order.size(); at++) {
    if (order[at] != at) return false;
  }
  return true;
}

}  // namespace restride
