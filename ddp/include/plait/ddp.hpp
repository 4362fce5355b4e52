// Data-parallel training over plain buffers: gradients in, their averages out. It knows no
// framework. docs/ddp.md explains it. Failures throw plait::Error.
#ifndef PLAIT_DDP_HPP_
#define PLAIT_DDP_HPP_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plait/plait.hpp"

namespace plait::ddp {

// Ranks must agree on every field but the name.
struct Parameter {
  std::string name;
  plait_type type = PLAIT_FLOAT32;
  uint64_t count = 0;
  std::string shape{};   // In words, such as "[3, 4]".
  bool frozen = false;   // It has no gradient, until Amend gives it one.
  uint64_t row = 0;      // If not 0, its gradient is sparse, in rows of this many elements.
  bool complex = false;  // Its elements are pairs, and are aligned as such.
};

// Called as each operation on gradients or tensors is posted. The function that it returns, if any,
// runs on any thread once the operation is complete, and must not wait or throw.
using Observer = std::function<std::function<void()>(const Op&)>;

// Called before the caller's stream is made to wait for an operation that is enqueued, and may yet
// fail. It may throw. The result is kept until the operation is complete.
using BeforeFollowing = std::function<std::shared_ptr<void>(const Request&)>;

struct Options {
  uint64_t bucket_bytes = 0;                        // Default: 4 MiB, or 25 MiB on a device.
  const plait_memory_provider* provider = nullptr;  // Owns every buffer. Null for host memory.
  int32_t device = 0;
  // Runs every 50 ms of a wait, and may throw to end it. That aborts the group.
  std::function<void()> while_waiting{};
  Observer observer{};
  // A forked child gets a copy of the host's buckets, at the parent's cost. Else it shares them.
  bool copy_on_fork = false;

  // The rest is for a device. This replaces the provider's allocator. Any stream may use the memory
  // at once. When it is freed, only the caller's stream may still have work on it.
  std::function<std::shared_ptr<void>(uint64_t bytes)> allocate{};
  // Runs before the buckets move, for the caller to let go of them. They then never exist twice.
  std::function<void()> before_move{};
  // If set, Finish and Broadcast make the caller's stream wait, and not the host. A failure may
  // then come after they have returned, so see plait_group_on_device_failure. Recover is refused,
  // and `communication` is not timed. Every rank must choose alike.
  BeforeFollowing before_following{};
};

// A sparse gradient. A row that appears more than once is the sum of its values.
struct Rows {
  uint64_t count = 0;
  const int64_t* indices = nullptr;
  const void* values = nullptr;
};

// Gradients of one type, one after the other.
struct Bucket {
  size_t index = 0;
  bool is_last = false;
  plait_type type = PLAIT_FLOAT32;
  uint64_t count = 0;
  std::vector<size_t> parameters{};
  std::shared_ptr<void> data{};
};

// Takes over how buckets are averaged. Every rank's calls come in the same order.
class Hook {
 public:
  virtual ~Hook() = default;
  // The average is the sum over `divisor`. Returns an operation for the reducer to run, or nothing
  // if the hook communicates by itself.
  virtual std::optional<Op> Start(const Bucket& bucket, int32_t divisor, void* stream) = 0;
  // Leaves the average in the bucket. The operation that Start returned is complete or, with
  // before_following, precedes what is put on `stream`.
  virtual void Finish(const Bucket& bucket, void* stream) = 0;
  // For a hook whose result depends on the buckets' contents. From the second step on, they are
  // then those that PyTorch's DistributedDataParallel would make.
  virtual bool wants_pytorch_buckets() const { return false; }
};

// What a step does once some ranks have joined.
enum class Uneven : uint8_t { kDivideBySize, kDivideByActive, kThrow };

// Which of the ranks that have not joined a broadcast copies from.
enum class Root : uint8_t { kLowest, kHighest };

// What a rank that has joined must do next.
enum class Turn : uint8_t { kBroadcast, kFinish, kEnd };

struct Timings {
  std::chrono::nanoseconds compute{};        // From the first gradient until Finish is called.
  std::chrono::nanoseconds communication{};  // While any bucket was under way.
  std::chrono::nanoseconds overlap{};        // While both were.
};

// One thread at a time may use it. On a device, `stream` is where the caller's work is.
class Reducer {
 public:
  // A collective, which names the first parameter that differs. `group` must outlive every call.
  Reducer(const Group& group, std::vector<Parameter> parameters, Options options = {});
  Reducer(Reducer&&) noexcept;
  Reducer& operator=(Reducer&&) noexcept;
  ~Reducer();  // Abandons a step that is under way.

  // A collective. Copies from the lowest rank that has not joined; after kEnd, from the lowest of
  // those that trained last. set_root may choose the highest instead.
  void Broadcast(std::span<const std::span<std::byte>> tensors, void* stream = nullptr);

  // Where a gradient is written, and its average found. Null for a frozen or sparse parameter.
  // Finish, Recover, Regroup and Relocate may move it.
  const std::shared_ptr<void>& gradient(size_t parameter) const;
  // Moves the bucket of a gradient that is not ready, with its contents, and leaves the old memory
  // to whoever still holds it. It is slow, and involves no other rank.
  void Relocate(size_t parameter, void* stream = nullptr);
  // The gradient is written, and will not be touched again before Finish. Any order will do.
  void Ready(size_t parameter, void* stream = nullptr);
  // As Ready, for a gradient left by an earlier step. It is averaged, but does not count as used.
  void Carry(size_t parameter, void* stream = nullptr);
  // The rows must last until Finish returns.
  void Ready(size_t parameter, const Rows& rows, void* stream = nullptr);
  // Adds to a gradient that was ready, or gives one to a frozen parameter. Finish calls `add` to
  // write the addition into gradient(). It costs a second reduction, which bypasses the hook.
  void Amend(size_t parameter, std::function<void()> add);
  // Before a step's first gradient: declares that the step adds to the last one, as a second loss
  // on the same batch does. The step fails unless all ranks that train declare this.
  void ContinueLastStep();
  // A collective, which ends the step. A gradient that was not ready counts as zeros.
  void Finish(void* stream = nullptr);
  // Gives up a step. If the other ranks are already in it, this aborts the group.
  void Abandon(const std::string& reason);

  // These describe the last whole step.
  uint64_t steps() const;
  bool used(size_t parameter) const;  // On any rank.
  // Every rank's rows, not yet divided by divisor().
  Rows rows(size_t parameter) const;
  int32_t divisor() const;
  int32_t active() const;  // Ranks that had not joined.
  Timings timings() const;
  std::span<const Bucket> buckets() const;

  // For a rank with no batches left. It calls this, and then Broadcast or Finish as it is told,
  // until kEnd. Then every rank calls Broadcast for the parameters.
  Turn Join();

  // After a failure, every rank of the shrunk group calls this. They agree on the last whole step.
  // True if that is the step whose Finish failed on this rank: its averages are then in place.
  bool Recover(const Group& survivors, void* stream = nullptr);

  // Instead of Recover, for a group that may have newcomers, whose reducers were made on a group of
  // one. Every rank calls it, and takes `root`'s count of steps and its buckets' layout, but no
  // averages. A rank whose parameters differ from the root's gets PLAIT_ERROR_MISMATCH, and should
  // destroy the group. The others get another error, and shrink it.
  void Regroup(const Group& group, int32_t root, void* stream = nullptr);

  // Fails the next step unless the ranks that train in it gave the same number. After Recover, a
  // checksum of the model shows that every optimizer applied the same steps.
  void Vouch(uint64_t checksum);

  // Every rank sets these alike, between steps.
  void set_hook(std::shared_ptr<Hook> hook);
  void set_uneven(Uneven uneven);
  void set_root(Root root);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace plait::ddp

#endif  // PLAIT_DDP_HPP_
