// Lets autograd compute a gradient straight into its bucket, which saves a copy.
//
// An operator cannot be told where to put its output, but it asks the CPU allocator. So a wrapper
// around that allocator answers with the parameter's slot in its bucket, for the allocation that
// became the gradient in the last step. That prediction can be wrong, so the reducer never writes
// to a slot while another tensor holds it.
#pragma once

#include <c10/core/Allocator.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

namespace plait::libtorch::detail {

// Smaller gradients are not worth it: they are copied in a few microseconds.
constexpr size_t kMinInPlaceBytes = size_t{64} << 10;

// A post hook of a parameter's AccumulateGrad node may also implement this. It is then called for
// each allocation that could become the parameter's gradient.
class AllocationHook {
 public:
  virtual ~AllocationHook() = default;
  // Null leaves the allocation to others.
  virtual c10::DataPtr TryAllocate(size_t bytes) = 0;
  virtual void OnAllocated(size_t bytes, const void* memory) = 0;
};

// For the life of the process, since storages keep a pointer to their allocator.
void InstallBucketAllocator();
// Null if the slot is misaligned, too many slots are allocated, or one is still mispredicted.
c10::DataPtr AllocateSlot(const std::shared_ptr<void>& slot);
bool IsSlotAllocated(const void* slot);
// The slot went to a tensor that outlived the pass, and that pins all of the model's old buckets.
// No slot is allocated until that tensor is freed.
void MarkSlotMispredicted(const void* slot);

// Predicts which of the allocations that a parameter's hook sees in a step becomes its gradient.
class AllocationPredictor {
 public:
  bool PredictsNext() const { return backoff_steps_ == 0 && predicted_ == seen_; }
  void Record(const void* memory) {
    if (seen_ < allocations_.size()) allocations_[seen_++] = memory;
  }
  // `gradient` is where it was computed, or null if it could not have stayed there.
  void Learn(const void* gradient);
  void Restart() { seen_ = 0; }
  // A misprediction moves the buckets, so each one doubles the steps until the next try.
  void BackOff() { backoff_steps_ = uint64_t{8} << std::min(mispredictions_++, 32); }

 private:
  std::array<const void*, 8> allocations_{};
  size_t seen_ = 0;
  std::optional<size_t> predicted_;
  uint64_t backoff_steps_ = 0;
  int mispredictions_ = 0;
};

}  // namespace plait::libtorch::detail
