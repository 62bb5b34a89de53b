// Written by restride. Strided views of tensors, and copies between them.

#pragma once

#include <executorch/runtime/kernel/kernel_includes.h>

#include "restride_copy.h"

namespace restride {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::runtime::KernelRuntimeContext;

// Up to this many rows, calls of memcpy take less time than choosing a kernel.
constexpr int64_t kFewRows = 8;

// Strides are in bytes. They follow the tensor's dim order, so no operator needs to know that.
struct View {
  struct Dim {
    int64_t extent, stride;
  };

  char* data;
  ScalarType dtype;
  int64_t itemsize;
  int rank;
  Dim dims[RESTRIDE_COPY_MAX_RANK];

  explicit View(const Tensor& tensor)
      : data(static_cast<char*>(tensor.mutable_data_ptr())),
        dtype(tensor.scalar_type()),
        itemsize(executorch::runtime::elementSize(dtype)),
        rank(static_cast<int>(tensor.dim())) {
    // The tensor's own strides have 32 bits, which a large one overflows.
    const auto sizes = tensor.sizes();
    const auto order = tensor.dim_order();
    int64_t stride = itemsize;
    for (int at = rank - 1; at >= 0; at--) {
      const int dim = order.data() ? order[at] : at;
      dims[dim] = {sizes[dim], stride};
      stride *= sizes[dim];
    }
  }

  View(const View& other) : data(other.data), dtype(other.dtype), itemsize(other.itemsize), rank(other.rank) {
    for (int dim = 0; dim < rank; dim++) dims[dim] = other.dims[dim];
  }

  bool empty() const;
  void narrow(int dim, int64_t start, int64_t length, int64_t step = 1);
  void insert(int dim, Dim inserted);
  Dim remove(int dim);
  // Makes two dims of one. The second has the extent `inner`, which must divide it.
  void split(int dim, int64_t inner);
};

// The two have the same extents. Casts if their dtypes differ.
void copy(KernelRuntimeContext& context, const View& from, const View& to);

// Cuts a result that has several parts into turns, so that a cache line which two parts share is fetched once.
// The cuts are only along dims that lie outside `joined`, the dim along which the parts take turns in memory.
class Turns {
 public:
  Turns(const View& result, int joined);
  bool next();
  // Copies what falls within this turn of a part that begins at `origin` in the result.
  void place(KernelRuntimeContext& context, const View& part, const int64_t* origin) const;

 private:
  const View& result_;
  int cuts_ = 0;
  int cut_dims_[RESTRIDE_COPY_MAX_RANK];
  int64_t starts_[RESTRIDE_COPY_MAX_RANK], lengths_[RESTRIDE_COPY_MAX_RANK];
};

}  // namespace restride
