#include "bucket_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

namespace plait::libtorch::detail {
namespace {

using AllocationHooks = c10::SmallVector<AllocationHook*, 8>;

// Whether this thread is in a backward pass without `inputs` or `create_graph`.
bool IsInPlainBackward() {
  const auto* const inputs = torch::autograd::get_current_graph_task_exec_info();
  return inputs != nullptr && inputs->empty() && !at::GradMode::is_enabled();
}

// The hooks of the parameters that the running node feeds, directly or through a few views.
AllocationHooks FindAllocationHooks() {
  constexpr int kMaxViews = 3;
  // A compiled graph is one node, with too many allocations to tell apart.
  constexpr uint32_t kMaxEdges = 16;
  AllocationHooks hooks;
  const auto follow = [&](const torch::autograd::Node* node) {
    for (int views = 0; views < kMaxViews && node != nullptr && node->num_outputs() == 1; ++views) {
      node = node->next_edge(0).function.get();
    }
    if (node == nullptr) return;
    for (const auto& each : node->post_hooks()) {
      auto* const hook = dynamic_cast<AllocationHook*>(each.get());
      if (hook != nullptr && std::ranges::count(hooks, hook) == 0) hooks.push_back(hook);
    }
  };
  const auto running = torch::autograd::get_current_node();
  if (!running || running->num_outputs() > kMaxEdges) return hooks;
  if (running->num_outputs() == 0) follow(running.get());
  for (const torch::autograd::Edge& edge : running->next_edges()) follow(edge.function.get());
  return hooks;
}

// Lock-free, since a fork could copy a lock while it is held.
struct BucketAllocator final : c10::Allocator {
  // An allocated slot. It is found by its address, which is all that a raw deleter is given.
  struct Slot {
    bool pins_old_buckets() const { return is_mispredicted && address != nullptr; }

    std::atomic<const void*> address = nullptr;
    std::atomic<bool> is_mispredicted = false;
    std::shared_ptr<void> owner;
  };

  static BucketAllocator& Get() {
    static BucketAllocator* const self = [] {
      auto* const made = new BucketAllocator;
      c10::SetCPUAllocator(made);
      return made;
    }();
    return *self;
  }

  static Slot* Find(const void* memory) {
    if (memory == nullptr) return nullptr;
    for (Slot& slot : Get().slots) {
      if (slot.address == memory) return &slot;
    }
    return nullptr;
  }

  static void Free(void* memory) {
    Slot* const slot = Find(memory);
    if (slot == nullptr) return Get().inner.raw_deallocate(memory);
    // Keeps the address from being reused until the entry is cleared.
    const std::shared_ptr<void> owner = std::move(slot->owner);
    slot->address = nullptr;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kMinInPlaceBytes || !IsInPlainBackward()) return inner.allocate(bytes);
    const AllocationHooks hooks = FindAllocationHooks();
    c10::DataPtr memory;
    for (AllocationHook* const hook : hooks) {
      if (!memory) memory = hook->TryAllocate(bytes);
    }
    if (!memory) memory = inner.allocate(bytes);
    for (AllocationHook* const hook : hooks) hook->OnAllocated(bytes, memory.get());
    return memory;
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner.raw_deleter() ? Free : nullptr; }
  bool is_simple_data_ptr(const c10::DataPtr& memory) const override {
    return inner.is_simple_data_ptr(memory);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner.copy_data(to, from, bytes);
  }

  c10::Allocator& inner = *c10::GetCPUAllocator();
  std::array<Slot, 64> slots;
};

}  // namespace

void InstallBucketAllocator() { BucketAllocator::Get(); }

c10::DataPtr AllocateSlot(const std::shared_ptr<void>& slot) {
  auto& slots = BucketAllocator::Get().slots;
  if (reinterpret_cast<uintptr_t>(slot.get()) % c10::gAlignment != 0) return {};
  if (std::ranges::any_of(slots, &BucketAllocator::Slot::pins_old_buckets)) return {};
  for (BucketAllocator::Slot& entry : slots) {
    if (const void* none = nullptr; entry.address.compare_exchange_strong(none, slot.get())) {
      entry.is_mispredicted = false;
      entry.owner = slot;
      return {slot.get(), slot.get(), BucketAllocator::Free, at::kCPU};
    }
  }
  return {};
}

bool IsSlotAllocated(const void* slot) { return BucketAllocator::Find(slot) != nullptr; }

void MarkSlotMispredicted(const void* slot) {
  if (BucketAllocator::Slot* const entry = BucketAllocator::Find(slot))
    entry->is_mispredicted = true;
}

void AllocationPredictor::Learn(const void* gradient) {
  if (seen_ == 0) return;
  predicted_.reset();
  for (size_t i = 0; i < seen_; ++i) {
    if (allocations_[i] == gradient) predicted_ = i;
  }
  if (backoff_steps_ != 0) --backoff_steps_;
  Restart();
}

}  // namespace plait::libtorch::detail
