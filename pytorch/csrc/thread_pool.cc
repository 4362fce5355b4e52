// Lends PyTorch's intra-op threads to Plait, for large collectives.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "plait/plait.hpp"
#include "pytorch/csrc/bindings.h"
#include "pytorch/csrc/completion_thread.h"

namespace plait::pytorch {
namespace {

// OpenMP would give a completion thread a second team, while the program computes with the first.
uint32_t PoolSize(void* /*context*/) {
  if (CompletionThread::IsCurrentThread() || at::in_parallel_region()) return 1;
  return at::get_num_threads();
}

// at::parallel_for is inline, and is serial unless its caller is built with the same OpenMP. An
// iterator's loop is compiled into PyTorch. Its tensor only gives each part an address.
void RunOnPool(void* /*context*/, uint32_t count, void (*work)(void* argument, uint32_t index),
               void* argument) {
  at::TensorIterator iterator;
  at::TensorBase parts;
  try {
    parts = at::detail::empty_cpu({count}, at::kByte);
    iterator = at::TensorIteratorConfig().add_const_input(parts).build();
  } catch (const std::exception&) {
    for (uint32_t index = 0; index < count; ++index) work(argument, index);
    return;
  }
  const auto* const first = static_cast<const char*>(parts.const_data_ptr());
  iterator.for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t length, int64_t /*rows*/) {
        for (int64_t i = 0; i < length; ++i) work(argument, data[0] - first + i);
      },
      /*grain_size=*/1);
}

}  // namespace

void LendThreadPool() {
  static constexpr plait_thread_pool kPool{sizeof(plait_thread_pool), 0, PoolSize, RunOnPool};
  Check(plait_set_thread_pool(&kPool));
}

}  // namespace plait::pytorch
