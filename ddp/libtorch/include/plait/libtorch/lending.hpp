// Lets autograd compute a gradient straight into its bucket. Not for direct use: see
// plait/libtorch/ddp.hpp.
//
// An operator cannot be told where to put a gradient, but it asks the CPU allocator. So that is
// wrapped, and lends a parameter's place to the allocation that became its gradient last time.
// That is a guess, so the place is never written while anything else has it on loan.
#ifndef PLAIT_LIBTORCH_LENDING_HPP_
#define PLAIT_LIBTORCH_LENDING_HPP_

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <optional>

namespace plait::libtorch::detail {

// A post hook of a parameter's accumulator may be one. It hears of each allocation that
// could become the gradient.
class Lender {
 public:
  virtual ~Lender() = default;
  // Null if it lends nothing.
  virtual c10::DataPtr Offer(size_t bytes) = 0;
  virtual void Note(size_t bytes, const void* memory) = 0;
};

class LendingAllocator final : public c10::Allocator {
 public:
  // A smaller gradient is copied in a few microseconds.
  static constexpr size_t kFewestBytes = size_t{64} << 10;

  // The first call installs it for good, since storages keep their allocator.
  static LendingAllocator& Get() {
    static LendingAllocator* const self = [] {
      auto* const made = new LendingAllocator(*c10::GetCPUAllocator());
      c10::SetCPUAllocator(made);
      return made;
    }();
    return *self;
  }

  // Null if the place is not fit for a tensor, too many are out, or one has strayed.
  c10::DataPtr Lend(const std::shared_ptr<void>& place) {
    if (reinterpret_cast<uintptr_t>(place.get()) % c10::gAlignment != 0) return {};
    if (std::ranges::any_of(loans_, &Loan::is_stray)) return {};
    for (Loan& loan : loans_) {
      if (const void* none = nullptr; loan.memory.compare_exchange_strong(none, place.get())) {
        loan.strayed = false;
        loan.owner = place;
        return {place.get(), place.get(), Release, at::kCPU};
      }
    }
    return {};
  }

  bool HasLent(const void* place) { return Find(place) != nullptr; }
  // Its borrower keeps it, and with it all of a model's old buckets. So it is the last for now.
  void WriteOff(const void* place) {
    if (Loan* const loan = Find(place)) loan->strayed = true;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kFewestBytes || !AccumulatesEverything()) return inner_.allocate(bytes);
    const Lenders lenders = LendersAhead();
    c10::DataPtr memory;
    for (Lender* const lender : lenders) {
      if (!memory) memory = lender->Offer(bytes);
    }
    if (!memory) memory = inner_.allocate(bytes);
    for (Lender* const lender : lenders) lender->Note(bytes, memory.get());
    return memory;
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return inner_.raw_deleter() != nullptr ? Release : nullptr;
  }
  bool is_simple_data_ptr(const c10::DataPtr& memory) const override {
    return inner_.is_simple_data_ptr(memory);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_.copy_data(to, from, bytes);
  }

 private:
  using Lenders = c10::SmallVector<Lender*, 8>;
  // Found by address, which is all that a raw allocation keeps. There is no lock for a fork to
  // copy.
  struct Loan {
    bool is_stray() const { return strayed && memory != nullptr; }

    std::atomic<const void*> memory = nullptr;
    std::atomic<bool> strayed = false;
    std::shared_ptr<void> owner;
  };

  explicit LendingAllocator(c10::Allocator& inner) : inner_(inner) {}

  // Whether this thread is in a plain backward pass, whose results stay with their parameters.
  static bool AccumulatesEverything() {
    const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
    return chosen != nullptr && chosen->empty() && !at::GradMode::is_enabled();
  }

  // Those of the parameters that the running node feeds, directly or through a few views.
  static Lenders LendersAhead() {
    constexpr int kMostViews = 3;
    // A compiled graph is one node, with too many allocations to tell apart.
    constexpr uint32_t kMostEdges = 16;
    Lenders lenders;
    const auto follow = [&](const torch::autograd::Node* node) {
      for (int views = 0; views < kMostViews && node != nullptr && node->num_outputs() == 1;
           ++views) {
        node = node->next_edge(0).function.get();
      }
      if (node == nullptr) return;
      for (const auto& hook : node->post_hooks()) {
        auto* const lender = dynamic_cast<Lender*>(hook.get());
        if (lender != nullptr && std::ranges::count(lenders, lender) == 0)
          lenders.push_back(lender);
      }
    };
    const auto running = torch::autograd::get_current_node();
    if (!running || running->num_outputs() > kMostEdges) return lenders;
    if (running->num_outputs() == 0) follow(running.get());
    for (const torch::autograd::Edge& edge : running->next_edges()) follow(edge.function.get());
    return lenders;
  }

  Loan* Find(const void* memory) {
    if (memory == nullptr) return nullptr;
    const auto found =
        std::ranges::find_if(loans_, [&](const Loan& loan) { return loan.memory == memory; });
    return found != loans_.end() ? &*found : nullptr;
  }

  static void Release(void* memory) {
    LendingAllocator& self = Get();
    Loan* const loan = self.Find(memory);
    if (loan == nullptr) return self.inner_.raw_deallocate(memory);
    // Its address must stay taken until the loan is struck off.
    const std::shared_ptr<void> owner = std::move(loan->owner);
    loan->memory = nullptr;
  }

  c10::Allocator& inner_;
  std::array<Loan, 64> loans_;
};

// Which of the allocations that a parameter's lender hears of will become its gradient.
class Forecast {
 public:
  bool FavorsNext() const { return doubts_ == 0 && expected_ == noted_; }

  void Note(const void* memory) {
    if (noted_ < allocations_.size()) allocations_[noted_++] = memory;
  }

  // `gradient` is null if it could not have stayed where it was computed.
  void Learn(const void* gradient) {
    if (noted_ == 0) return;
    expected_.reset();
    for (size_t i = 0; i < noted_; ++i) {
      if (allocations_[i] == gradient) expected_ = i;
    }
    if (doubts_ != 0) --doubts_;
    Restart();
  }

  void Restart() { noted_ = 0; }
  // A wrong loan moves the buckets, so each doubles the steps that pass before the next.
  void Doubt() { doubts_ = uint64_t{8} << std::min(mistakes_++, 32); }

 private:
  std::array<const void*, 8> allocations_{};
  size_t noted_ = 0;
  std::optional<size_t> expected_;
  uint64_t doubts_ = 0;
  int mistakes_ = 0;
};

inline bool IsSoleHolder(const at::Tensor& tensor) {
  return torch::autograd::impl::is_tensor_stealable(tensor) && tensor.storage().use_count() == 1;
}

// Whether the program and the rest of the pass have no way to `gradient`'s memory. `incoming` is
// what its accumulator was given, and is still holding.
inline bool IsUnshared(const at::Tensor& gradient, const at::Tensor& incoming) {
  using torch::autograd::impl::is_tensor_stealable;
  if (!gradient.has_storage() || !is_tensor_stealable(gradient)) return false;
  size_t holders = 1;
  if (incoming.defined() && incoming.has_storage() && incoming.is_alias_of(gradient)) {
    if (!is_tensor_stealable(incoming)) return false;
    if (incoming.is_view() && !is_tensor_stealable(at::Tensor(incoming._base()), 2)) return false;
    holders += incoming.is_view() ? 2 : 1;
  }
  // A lazy clone shares it behind a context of its own.
  const c10::DataPtr& memory = gradient.storage().data_ptr();
  return gradient.storage().use_count() == holders && memory.get() == memory.get_context();
}

}  // namespace plait::libtorch::detail

#endif  // PLAIT_LIBTORCH_LENDING_HPP_
