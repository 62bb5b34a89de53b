// Written by restride. The operators that read through an index. Each checks all of it before it writes anything.

#include <algorithm>

#include "restride_checks.h"
#include "restride_ops.h"

namespace restride::native {
namespace {

// How many items' offsets are worked out at a time, on the stack.
constexpr int kBatch = 32;

// An index, and the first dim of the input that it applies to. A mask applies to as many dims as it has.
struct Index {
  const Tensor* tensor;
  int dim;
};

// Where the operators differ.
struct Rules {
  bool counts_from_end;
  // The fewest dims that the indices give the result.
  int least_rank;
};
constexpr Rules kEmbedding = {false, 0}, kIndexSelect = {false, 1}, kIndex = {true, 0};

bool is_integers(const Tensor& index) {
  return index.scalar_type() == ScalarType::Long || index.scalar_type() == ScalarType::Int;
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == ScalarType::Bool || index.scalar_type() == ScalarType::Byte;
}

// Calls `use` with the index's data, as int64_t or int32_t.
template <typename Use>
auto with_entries(const Tensor& index, Use use) {
  return index.scalar_type() == ScalarType::Long ? use(index.const_data_ptr<int64_t>())
                                                 : use(index.const_data_ptr<int32_t>());
}

bool in_range(const Tensor& index, int64_t extent, bool counts_from_end) {
  const uint64_t shift = counts_from_end ? extent : 0, limit = extent + shift;
  return with_entries(index, [&](auto* entries) {
    bool all = true;
    for (int64_t at = 0, count = index.numel(); at < count; at++) all &= int64_t{entries[at]} + shift < limit;
    return all;
  });
}

// The entry that lies `offset` bytes into an index, counted from the start of a dim of this extent.
template <typename Entry>
int64_t entry_at(const Entry* entries, int64_t offset, int64_t extent) {
  const int64_t entry = *reinterpret_cast<const Entry*>(reinterpret_cast<const char*>(entries) + offset);
  return entry < 0 ? entry + extent : entry;
}

// The offset of each of a batch of items, in the input and in the result.
struct Batch {
  int count;
  int64_t source[kBatch], destination[kBatch];
};

// Adds one index's share to the source offsets of the items from `first` on. `shape` is what the indices broadcast to.
void add_entries(Batch& batch, int64_t first, const Tensor& index, View::Dim indexed, const View& shape) {
  const View own(index);
  View broadcast(shape);
  for (int dim = 0, own_dim = own.rank - shape.rank; dim < shape.rank; dim++, own_dim++) {
    broadcast.dims[dim].stride = own_dim >= 0 && own.dims[own_dim].extent > 1 ? own.dims[own_dim].stride : 0;
  }
  Cursor cursor(broadcast.dims, broadcast.rank, first);
  with_entries(index, [&](auto* entries) {
    for (int item = 0; item < batch.count; item++, cursor.next()) {
      batch.source[item] += entry_at(entries, cursor.offset, indexed.extent) * indexed.stride;
    }
  });
}

// The same for a mask, whose first `passed` elements earlier batches have used. Its true elements lie along the last
// broadcast dim, so starting again at its end is all that broadcasting takes.
void add_mask(Batch& batch, int64_t& passed, const Tensor& index, const View::Dim* indexed) {
  const View mask(index);
  Cursor in_mask(mask.dims, mask.rank, passed), in_source(indexed, mask.rank, passed);
  for (int item = 0; item < batch.count; passed++, in_mask.next(), in_source.next()) {
    if (mask.data[in_mask.offset]) batch.source[item++] += in_source.offset;
  }
}

// `from` and `to` have the dims that no index applies to.
void copy_batch(const Batch& batch, const View& from, const View& to) {
  int rank = to.rank;
  int64_t run = to.itemsize, runs = 1;
  while (rank && from.dims[rank - 1].stride == run && to.dims[rank - 1].stride == run) run *= to.dims[--rank].extent;
  for (int dim = 0; dim < rank; dim++) runs *= to.dims[dim].extent;
  with_element_copier(run, [&](auto copy_run) {
    for (Cursor source(from.dims, rank), destination(to.dims, rank); runs--; source.next(), destination.next()) {
      const char* const read = from.data + source.offset;
      char* const written = to.data + destination.offset;
      for (int item = 0; item < batch.count; item++) {
        copy_run(written + batch.destination[item], read + batch.source[item]);
      }
    }
  });
}

// Broadcasts the dim of `shape` that is `back` from its end with this extent.
bool broadcast_with(View& shape, int back, int64_t extent) {
  int64_t& joint = shape.dims[shape.rank - 1 - back].extent;
  if (joint == 1) joint = extent;
  return extent == 1 || extent == joint;
}

// NumPy's advanced indexing, for any number of indices and masks in any dim order.
Tensor& take_any(Context& context, const Tensor& in, ArrayRef<Index> indices, Rules rules, Tensor& out) {
  const View source(in);
  View broadcast(source), from(source);
  broadcast.rank = rules.least_rank;
  for (const Index& index : indices) {
    broadcast.rank = std::max(broadcast.rank, is_mask(*index.tensor) ? 1 : static_cast<int>(index.tensor->dim()));
  }
  std::fill_n(broadcast.dims, broadcast.rank, View::Dim{1, 0});

  uint32_t indexed = 0;
  bool adjacent = true;
  for (const auto& [index, dim] : indices) {
    const int rank = static_cast<int>(index->dim());
    adjacent &= !indexed || (indexed >> (dim - 1) & 1);
    if (is_mask(*index)) {
      for (int at = 0; at < rank; at++) {
        REQUIRE(index->size(at) == in.size(dim + at), "a mask must have the shape of the dims that it applies to");
        indexed |= 1u << (dim + at);
      }
      const uint8_t* const mask = index->const_data_ptr<uint8_t>();
      const int64_t chosen = index->numel() - std::count(mask, mask + index->numel(), 0);
      REQUIRE(broadcast_with(broadcast, 0, chosen), "the indices do not broadcast");
    } else {
      indexed |= 1u << dim;
      for (int at = 0; at < rank; at++) {
        REQUIRE(broadcast_with(broadcast, rank - 1 - at, index->size(at)), "the indices do not broadcast");
      }
    }
  }
  from.rank = 0;
  for (int dim = 0; dim < source.rank; dim++) {
    if (!(indexed >> dim & 1)) from.dims[from.rank++] = source.dims[dim];
  }
  REQUIRE(from.rank + broadcast.rank <= kMaxRank, "the result has too many dims");

  // The broadcast dims take the place of the indexed ones if those are neighbours, and otherwise come first.
  const int place = adjacent ? indices[0].dim : 0;
  View shape(from);
  for (int dim = 0; dim < broadcast.rank; dim++) shape.insert(place + dim, broadcast.dims[dim]);
  REQUIRE_RESIZED(shape);
  // As in the portable kernel, several indices go unchecked if nothing is read through them.
  if (out.numel() == 0 && indices.size() > 1) return out;
  for (const auto& [index, dim] : indices) {
    REQUIRE(is_mask(*index) || in_range(*index, in.size(dim), rules.counts_from_end), "an index is out of range");
  }
  if (out.numel() == 0) return out;

  View to(out);
  int64_t items = 1, passed[kMaxRank] = {};
  for (int dim = 0; dim < broadcast.rank; dim++) {
    broadcast.dims[dim] = to.remove(place);
    items *= broadcast.dims[dim].extent;
  }
  Cursor destination(broadcast.dims, broadcast.rank);
  for (int64_t first = 0; first < items; first += kBatch) {
    Batch batch;
    batch.count = static_cast<int>(std::min<int64_t>(kBatch, items - first));
    for (int item = 0; item < batch.count; item++, destination.next()) {
      batch.source[item] = 0;
      batch.destination[item] = destination.offset;
    }
    for (const auto& [index, dim] : indices) {
      if (is_mask(*index)) {
        add_mask(batch, passed[dim], *index, source.dims + dim);
      } else {
        add_entries(batch, first, *index, source.dims[dim], broadcast);
      }
    }
    copy_batch(batch, from, to);
  }
  return out;
}

// Takes items along one dim by an index of integers. In C order, each item is one run of bytes.
Tensor& take(Context& context, const Tensor& in, int dim, const Tensor& index, Rules rules, Tensor& out) {
  REQUIRE_RANK(index);
  REQUIRE(is_integers(index), "the index must be int64 or int32");
  if (!in_c_order(in) || !in_c_order(index) || !in_c_order(out)) {
    const Index only = {&index, dim};
    return take_any(context, in, {&only, 1}, rules, out);
  }
  View shape(in);
  const int64_t extent = shape.dims[dim].extent, item_bytes = shape.dims[dim].stride, count = index.numel();
  const auto sizes = in.sizes();
  REQUIRE(shape.rank - 1 + index.dim() <= kMaxRank, "the result has too many dims");
  shape.rank = dim;
  for (const int64_t size : index.sizes()) shape.dims[shape.rank++].extent = size;
  if (index.dim() < rules.least_rank) shape.dims[shape.rank++].extent = 1;
  for (size_t at = dim + 1; at < sizes.size(); at++) shape.dims[shape.rank++].extent = sizes[at];
  REQUIRE(in_range(index, extent, rules.counts_from_end), "an index is out of range");
  REQUIRE_RESIZED(shape);

  char* const start = out.mutable_data_ptr<char>();
  const char *const source = shape.data, *const end = start + out.numel() * shape.itemsize;
  with_entries(index, [=](auto* entries) {
    with_run_copier(item_bytes, [=](auto copy_item) {
      const char* from = source;
      for (char* to = start; to < end; from += extent * item_bytes) {
        for (int64_t at = 0; at < count; at++, to += item_bytes) {
          copy_item(to, from + entry_at(entries + at, 0, extent) * item_bytes);
        }
      }
    });
  });
  return out;
}

// A tensor with no dims counts as one with a single element.
View with_a_dim(const Tensor& tensor) {
  View view(tensor);
  if (view.rank == 0) view.dims[view.rank++] = {1, view.itemsize};
  return view;
}

}  // namespace

Tensor& embedding_out(Context& context, const Tensor& in, const Tensor& index, int64_t /*padding_idx*/,
                      bool /*scale_grad_by_freq*/, bool /*sparse*/, Tensor& out) {
  REQUIRE_ALIKE();
  REQUIRE(in.dim() == 2, "the weights must have 2 dims");
  return take(context, in, 0, index, kEmbedding, out);
}

Tensor& index_select_out(Context& context, const Tensor& in, int64_t dim, const Tensor& index, Tensor& out) {
  REQUIRE_ALIKE();
  REQUIRE_DIM(dim, std::max<int64_t>(in.dim(), 1));
  REQUIRE(index.dim() <= 1, "the index must have at most 1 dim");
  if (in.dim() > 0) return take(context, in, static_cast<int>(dim), index, kIndexSelect, out);
  REQUIRE(is_integers(index) && index.numel() == 1 && in_range(index, 1, false), "a scalar's index must be one 0");
  return copy_to(context, View(in), out);
}

// A list is no part of a key, so this kernel gets the calls with several indices or with masks too.
Tensor& index_Tensor_out(Context& context, const Tensor& in, ArrayRef<std::optional<Tensor>> indices, Tensor& out) {
  REQUIRE_ALIKE();
  Index given[kMaxRank];
  size_t count = 0;
  int dim = 0;
  for (const std::optional<Tensor>& index : indices) {
    const int64_t dims = index && is_mask(*index) ? index->dim() : 1;
    REQUIRE(dims > 0, "a mask must have a dim");
    REQUIRE(dim + dims <= in.dim(), "there are more indices than dims");
    if (index) {
      REQUIRE_RANK(*index);
      REQUIRE(is_integers(*index) || is_mask(*index), "an index must be int64, int32, bool or uint8");
      given[count++] = {&*index, dim};
    }
    dim += static_cast<int>(dims);
  }
  if (count == 0) return copy_to(context, View(in), out);
  const Index& first = given[0];
  if (count == 1 && is_integers(*first.tensor)) return take(context, in, first.dim, *first.tensor, kIndex, out);
  return take_any(context, in, {given, count}, kIndex, out);
}

Tensor& gather_out(Context& context, const Tensor& in, int64_t dim, const Tensor& index, bool /*sparse_grad*/,
                   Tensor& out) {
  REQUIRE_ALIKE();
  REQUIRE_RANK(index);
  View from = with_a_dim(in);
  REQUIRE_DIM(dim, from.rank);
  if (index.numel() == 0) {
    REQUIRE_RESIZED(View(index));
    return out;
  }
  REQUIRE(is_integers(index), "the index must be int64 or int32");
  const View positions = with_a_dim(index);
  REQUIRE(positions.rank == from.rank, "the index must have as many dims as the input");
  const View::Dim indexed = from.dims[dim];
  from.dims[dim].stride = 0;
  // The inner loop takes the last dim that has more than one element.
  int inner = 0;
  for (int at = 0; at < from.rank; at++) {
    const int64_t extent = positions.dims[at].extent;
    REQUIRE(at == dim || extent <= from.dims[at].extent, "the index is larger than the input in another dim");
    from.dims[at].extent = extent;
    if (extent > 1) inner = at;
  }
  REQUIRE(in_range(index, indexed.extent, false), "an index is out of range");
  if (!out.sizes().equals(index.sizes())) REQUIRE_RESIZED(View(index));

  const View to = with_a_dim(out);
  const int64_t length = to.dims[inner].extent, to_step = to.dims[inner].stride, elements = index.numel();
  const int64_t from_step = from.dims[inner].stride, index_step = positions.dims[inner].stride;
  with_entries(index, [&](auto* entries) {
    with_element_copier(to.itemsize, [&](auto copy_element) {
      Cursor source(from.dims, inner), position(positions.dims, inner), destination(to.dims, inner);
      for (int64_t done = 0; done < elements; done += length, source.next(), position.next(), destination.next()) {
        const char* const read = from.data + source.offset;
        char* const written = to.data + destination.offset;
        for (int64_t at = 0; at < length; at++) {
          const int64_t entry = entry_at(entries, position.offset + at * index_step, 0);
          copy_element(written + at * to_step, read + at * from_step + entry * indexed.stride);
        }
      }
    });
  });
  return out;
}

}  // namespace restride::native
