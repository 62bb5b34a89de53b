// Written by restride. The signatures are those that ExecuTorch's code generator derives from functions.yaml.

#pragma once

#include <executorch/runtime/kernel/kernel_includes.h>

#include <optional>

namespace restride::native {

using executorch::aten::ArrayRef;
using executorch::aten::Scalar;
using executorch::aten::Tensor;
using Context = executorch::runtime::KernelRuntimeContext;
using Integers = ArrayRef<int64_t>;

Tensor& permute_copy_out(Context& context, const Tensor& in, Integers dims, Tensor& out);
Tensor& transpose_copy_int_out(Context& context, const Tensor& in, int64_t dim0, int64_t dim1, Tensor& out);
Tensor& t_copy_out(Context& context, const Tensor& in, Tensor& out);
Tensor& select_copy_int_out(Context& context, const Tensor& in, int64_t dim, int64_t index, Tensor& out);
Tensor& slice_copy_Tensor_out(Context& context, const Tensor& in, int64_t dim, std::optional<int64_t> start,
                              std::optional<int64_t> end, int64_t step, Tensor& out);
Tensor& narrow_copy_out(Context& context, const Tensor& in, int64_t dim, int64_t start, int64_t length, Tensor& out);
Tensor& flip_out(Context& context, const Tensor& in, Integers dims, Tensor& out);
Tensor& expand_copy_out(Context& context, const Tensor& in, Integers sizes, bool implicit, Tensor& out);
Tensor& cat_out(Context& context, ArrayRef<Tensor> inputs, int64_t dim, Tensor& out);
Tensor& stack_out(Context& context, ArrayRef<Tensor> inputs, int64_t dim, Tensor& out);
void split_with_sizes_copy_out(Context& context, const Tensor& in, Integers sizes, int64_t dim, ArrayRef<Tensor> out);
Tensor& repeat_out(Context& context, const Tensor& in, Integers repeats, Tensor& out);
Tensor& reflection_pad1d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& reflection_pad2d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& reflection_pad3d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& replication_pad1d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& replication_pad2d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& replication_pad3d_out(Context& context, const Tensor& in, Integers pad, Tensor& out);
Tensor& constant_pad_nd_out(Context& context, const Tensor& in, Integers pad, const Scalar& value, Tensor& out);
Tensor& pixel_shuffle_out(Context& context, const Tensor& in, int64_t factor, Tensor& out);
Tensor& pixel_unshuffle_out(Context& context, const Tensor& in, int64_t factor, Tensor& out);
Tensor& dim_order_copy_out(Context& context, const Tensor& in, bool non_blocking, std::optional<Integers> dim_order,
                           Tensor& out);

Tensor& embedding_out(Context& context, const Tensor& in, const Tensor& index, int64_t padding_idx,
                      bool scale_grad_by_freq, bool sparse, Tensor& out);
Tensor& index_select_out(Context& context, const Tensor& in, int64_t dim, const Tensor& index, Tensor& out);
Tensor& index_Tensor_out(Context& context, const Tensor& in, ArrayRef<std::optional<Tensor>> indices, Tensor& out);
Tensor& gather_out(Context& context, const Tensor& in, int64_t dim, const Tensor& index, bool sparse_grad, Tensor& out);

}  // namespace restride::native
