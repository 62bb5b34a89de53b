// Written by restride. Registers each kernel for the keys in restride_keys.inc when this file is loaded.
// A kernel with a key takes precedence over the portable one, which has none.

#include <executorch/extension/kernel_util/make_boxed_from_unboxed_functor.h>

#include <algorithm>
#include <cstring>

#include "restride_ops.h"

namespace {

using executorch::runtime::EValue;
using executorch::runtime::Kernel;

// Overfilling the runtime's table aborts. By default it holds 2000, some of which are left for other libraries.
#ifdef MAX_KERNEL_NUM
constexpr size_t kMostKernels = MAX_KERNEL_NUM;
#else
constexpr size_t kMostKernels = 1600;
#endif

// Registering a key twice aborts, and the library of another model may have been loaded before this one.
void add(const char* name, const char* key, executorch::runtime::OpFunction function) {
  const Kernel kernel(name, key, function);
  const auto known = executorch::runtime::get_registered_kernels();
  const auto same = [&](const Kernel& other) {
    return std::strcmp(other.name_, name) == 0 && other.kernel_key_ == kernel.kernel_key_;
  };
  if (std::any_of(known.begin(), known.end(), same)) return;
  if (known.size() >= kMostKernels) {
    ET_LOG(Error, "restride: the table of kernels is full, so %s stays portable for %s", name, key);
    return;
  }
  (void)executorch::runtime::register_kernel(kernel);
}

template <typename Result, typename Context, typename... Arguments>
constexpr size_t count_arguments(Result (&)(Context, Arguments...)) {
  return sizeof...(Arguments);
}

constexpr char kProfiledAs[] = "restride";

// Takes a kernel's arguments from a stack of values, whose last is the result.
template <auto& function>
void boxed(executorch::runtime::KernelRuntimeContext& context, executorch::runtime::Span<EValue*> stack) {
  ET_KERNEL_CHECK_MSG(context, stack.size() == count_arguments(function) + 1, InvalidProgram, , "wrong arguments");
  executorch::extension::WrapUnboxedIntoFunctor<EXECUTORCH_FN_TYPE(function, kProfiledAs)>::call(context, stack);
}

// ExecuTorch's wrapper takes only a kernel that writes one tensor.
template <>
[[maybe_unused]] void boxed<restride::native::split_with_sizes_copy_out>(
    executorch::runtime::KernelRuntimeContext& context, executorch::runtime::Span<EValue*> stack) {
  const bool fits = stack.size() == 5 && stack[0]->isTensor() && stack[1]->isIntList() && stack[2]->isInt() &&
                    stack[3]->isTensorList();
  ET_KERNEL_CHECK_MSG(context, fits, InvalidProgram, , "wrong arguments");
  executorch::runtime::internal::EventTracerProfileOpScope profiled(context.internal_event_tracer(), kProfiledAs);
  restride::native::split_with_sizes_copy_out(context, stack[0]->toTensor(), stack[1]->toIntList(), stack[2]->toInt(),
                                              stack[3]->toTensorList());
  executorch::runtime::internal::event_tracer_log_evalue(context.internal_event_tracer(), *stack[3]);
}

[[maybe_unused]] const bool registered = [] {
#define RESTRIDE_KERNEL(name, key, function) add(name, key, boxed<restride::native::function>);
#include "restride_keys.inc"
  return true;
}();

}  // namespace
