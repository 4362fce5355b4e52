// Keeps the frames of finished coroutines for the next ones. The standard library's pool would do,
// but libstdc++'s crashes when it cannot grow.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <memory_resource>
#include <new>
#include <utility>

namespace plait::core {

class FramePool final : public std::pmr::memory_resource {
 public:
  FramePool() = default;
  FramePool(const FramePool&) = delete;
  FramePool& operator=(const FramePool&) = delete;
  ~FramePool() override {
    for (Block* next : free_) {
      while (next != nullptr) ::operator delete(std::exchange(next, next->next));
    }
  }

 private:
  struct Block {
    Block* next;
  };

  // Sizes are rounded up to powers of two, and the alignment is that of operator new.
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    Block*& first = free_[std::bit_width(bytes - 1)];
    if (first == nullptr) return ::operator new(std::bit_ceil(bytes));
    return std::exchange(first, first->next);
  }
  void do_deallocate(void* memory, size_t bytes, size_t /*alignment*/) override {
    Block*& first = free_[std::bit_width(bytes - 1)];
    first = new (memory) Block{first};
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::array<Block*, 64> free_{};
};

}  // namespace plait::core
