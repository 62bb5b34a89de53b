// Written by restride. Strided views of tensors, and copies between them.

#pragma once

#include <executorch/runtime/kernel/kernel_includes.h>

#include <cstring>

#include "restride_copy.h"

namespace restride {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::runtime::KernelRuntimeContext;

// Up to this many rows, calls of memcpy take less time than choosing a kernel.
constexpr int64_t kFewRows = 8;
// A turn and its inputs fit in L2.
constexpr int64_t kTurnBytes = 64 << 10;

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

// Walks the elements of some dims in C order, from the one numbered `position`. After the last comes the first again.
class Cursor {
 public:
  int64_t offset = 0;

  Cursor(const View::Dim* dims, int rank, int64_t position = 0) : dims_(dims), rank_(rank) {
    for (int dim = rank - 1; dim >= 0; dim--) {
      at_[dim] = position ? position % dims[dim].extent : 0;
      if (position) position /= dims[dim].extent;
      offset += at_[dim] * dims[dim].stride;
    }
  }

  void next() {
    for (int dim = rank_ - 1; dim >= 0; dim--) {
      offset += dims_[dim].stride;
      if (++at_[dim] < dims_[dim].extent) return;
      offset -= at_[dim] * dims_[dim].stride;
      at_[dim] = 0;
    }
  }

 private:
  const View::Dim* dims_;
  int rank_;
  int64_t at_[RESTRIDE_COPY_MAX_RANK];
};

// A copier is a function (to, from) that copies `nbytes`. Choosing it outside a loop leaves a few moves inside.
template <int Bytes>
struct FixedCopier {
  static constexpr int64_t nbytes = Bytes;
  void operator()(char* to, const char* from) const { std::memcpy(to, from, Bytes); }
};

// For `Least` to twice that many bytes, as a head and a tail that may overlap.
template <int Least>
struct ShortCopier {
  int64_t nbytes;
  void operator()(char* to, const char* from) const {
    std::memcpy(to, from, Least);
    std::memcpy(to + nbytes - Least, from + nbytes - Least, Least);
  }
};

struct LongCopier {
  int64_t nbytes;
  void operator()(char* to, const char* from) const { std::memcpy(to, from, nbytes); }
};

// Calls `use` with a copier for `nbytes`, which is likely to be the size of an element.
template <typename Use>
void with_element_copier(int64_t nbytes, Use use) {
  if (nbytes == 4) return use(FixedCopier<4>{});
  if (nbytes == 2) return use(FixedCopier<2>{});
  if (nbytes == 1) return use(FixedCopier<1>{});
  if (nbytes == 8) return use(FixedCopier<8>{});
  use(LongCopier{nbytes});
}

// The same for a run of any length, at the cost of more code. For an empty run, `use` is not called.
template <typename Use>
void with_run_copier(int64_t nbytes, Use use) {
  if (nbytes == 0) return;
  if (nbytes > 64 || nbytes == 8 || nbytes <= 4) return with_element_copier(nbytes, use);
  if (nbytes > 32) return use(ShortCopier<32>{nbytes});
  if (nbytes > 16) return use(ShortCopier<16>{nbytes});
  if (nbytes > 8) return use(ShortCopier<8>{nbytes});
  use(ShortCopier<4>{nbytes});
}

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
