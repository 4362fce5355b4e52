// The coroutine type in which collectives are written. A routine starts when it is awaited, and its
// frame comes from the pool of its first argument, so that a warm group allocates nothing.
#pragma once

#include <coroutine>
#include <cstddef>
#include <exception>
#include <memory_resource>
#include <utility>

// g++ before 13 wrongly pairs a templated operator new against the promise's operator delete.
#pragma GCC diagnostic ignored "-Wmismatched-new-delete"

namespace plait::core {

class [[nodiscard]] Routine {
 public:
  struct promise_type {
    // The pool's address sits before the frame.
    static constexpr size_t kHeader = alignof(std::max_align_t);

    template <typename Owner, typename... Rest>
    static void* operator new(size_t bytes, Owner& owner, const Rest&... /*rest*/) {
      std::pmr::memory_resource* pool = owner.pool();
      auto* block = static_cast<std::byte*>(pool->allocate(kHeader + bytes));
      *reinterpret_cast<std::pmr::memory_resource**>(block) = pool;
      return block + kHeader;
    }
    static void operator delete(void* frame, size_t bytes) {
      std::byte* block = static_cast<std::byte*>(frame) - kHeader;
      (*reinterpret_cast<std::pmr::memory_resource**>(block))->deallocate(block, kHeader + bytes);
    }

    struct ResumeCaller : std::suspend_always {
      static std::coroutine_handle<> await_suspend(
          std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().caller;
      }
    };

    Routine get_return_object() {
      return Routine(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    static std::suspend_always initial_suspend() { return {}; }
    static ResumeCaller final_suspend() noexcept { return {}; }
    static void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr error;
  };

  Routine() = default;
  Routine(Routine&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Routine& operator=(Routine other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Routine() {
    if (handle_) handle_.destroy();
  }

  std::coroutine_handle<> handle() const { return handle_; }

  // A default routine has nothing to do.
  bool await_ready() const { return !handle_; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  void await_resume() const {
    if (handle_ && handle_.promise().error) std::rethrow_exception(handle_.promise().error);
  }

 private:
  explicit Routine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

}  // namespace plait::core
