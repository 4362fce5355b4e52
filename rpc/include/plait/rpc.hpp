// Calls between named workers, and references to values that stay with their owners. It knows no
// framework. docs/rpc.md explains it. Everything is thread-safe, and failures throw plait::Error.
#ifndef PLAIT_RPC_HPP_
#define PLAIT_RPC_HPP_

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.hpp"

namespace plait::rpc {

namespace detail {
struct Call;
struct Handle;
class Responder;
class Worker;
}  // namespace detail

class Engine;  // See plait/autograd.hpp.
class Future;
struct Message;

// Zero means no limit, and nullopt means Options::timeout.
using Timeout = std::optional<std::chrono::milliseconds>;

// An engine's handle on a place in its graph, or on a gradient.
using Variable = std::shared_ptr<void>;

// Host memory that is sent without a copy. Leave it unchanged until the call is over.
struct Tensor {
  std::shared_ptr<void> data;
  uint64_t bytes = 0;
  std::string form{};   // Its type and shape, in the framework's own words.
  Variable variable{};  // If set within a context, its gradient comes back.
  // A message's tensors that set this and have the same memory also share memory on arrival.
  bool shares_data = false;
};

// What a reference refers to.
class Value {
 public:
  virtual ~Value() = default;
  virtual Message Encode() const = 0;
};

// The value lives until the last copy of this, on any worker, is destroyed or its worker dies.
class Ref {
 public:
  explicit Ref(std::shared_ptr<detail::Handle> handle) : handle_(std::move(handle)) {}

  // These are -1 and empty if the owner left the job before this worker came, or long ago.
  int32_t owner() const;
  std::string owner_name() const;
  uint64_t id() const;  // The same for every copy.
  bool is_owner() const;
  // The owner has counted this copy. For one that came in a message, waits for the owner's answer.
  bool is_confirmed() const;
  Future Fetch(Timeout timeout = {}) const;
  // Only on the owner. Waits until the value exists.
  std::shared_ptr<const Value> LocalValue(Timeout timeout = {}) const;

 private:
  friend detail::Worker;
  std::shared_ptr<detail::Handle> handle_;
};

struct Message {
  std::string bytes{};
  std::vector<Tensor> tensors{};
  std::vector<Ref> refs{};
};

// A call failed. The text names its worker.
class RemoteError : public Error {
 public:
  RemoteError(plait_status status, std::string kind, const std::string& message)
      : Error(status, message), kind_(std::move(kind)) {}

  // The `kind` given to Reply::Fail, such as the type of an exception.
  const std::string& kind() const { return kind_; }

 private:
  std::string kind_;
};

class Future {
 public:
  explicit Future(std::shared_ptr<detail::Call> call) : call_(std::move(call)) {}

  bool done() const;
  // The result lives as long as this future.
  const Message& Wait() const;
  // Runs `continuation` on a thread of the agent's once it is done. It may block, and make calls.
  void Then(std::function<void(const Future&)> continuation) const;

 private:
  std::shared_ptr<detail::Call> call_;
};

// Only the first answer counts. If every copy is destroyed without one, the call fails.
class Reply {
 public:
  explicit Reply(std::shared_ptr<detail::Responder> responder) : responder_(std::move(responder)) {}

  void Send(Message result) const;
  // For Agent::Remote it is kept as it is, and encoded only when it is fetched.
  void Send(std::shared_ptr<const Value> result) const;
  void Fail(const std::string& kind, const std::string& text) const;

 private:
  std::shared_ptr<detail::Responder> responder_;
};

// It may answer later, from any thread. An exception fails the call.
using Function = std::function<void(Message arguments, Reply reply)>;

struct Options {
  std::map<std::string, Function, std::less<>> functions{};  // Others can run only these.
  // How many functions run at once. One that makes a call, or waits for one, no longer counts.
  uint32_t threads = 16;
  std::chrono::milliseconds timeout{60'000};
  // A call waits while this many to its worker are unanswered.
  uint32_t max_pending = 1024;
  std::shared_ptr<Engine> engine{};
  // Runs every 50 ms of a wait, and may throw to end it.
  std::function<void()> while_waiting{};
  // Wraps the main function of each of the agent's threads.
  std::function<void(const std::function<void()>&)> around_thread{};
};

// What is alive on one worker.
struct Counts {
  uint64_t calls = 0;       // Unanswered calls that it made.
  uint64_t values = 0;      // Values that it owns.
  uint64_t references = 0;  // References to other workers' values.
  uint64_t contexts = 0;
};

class Agent {
 public:
  // For a job of fixed size. A collective of `group`, which must be tagged, and which nothing else
  // may use. A worker's id is its rank. Calls may arrive before this returns.
  Agent(const std::string& name, Group group, Options options);
  // For a job whose workers come and go. Joins the job at `config.rendezvous`, a tcp:// or file://
  // address, or starts it if none runs there. No other member may have this name or id. Returns
  // once all members know this worker. `config` has no store, rank or size.
  Agent(const std::string& name, int32_t id, const GroupConfig& config, Options options);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // Serves until every live worker has called this and all work is done. Then it stops. In a
  // job whose workers come and go, it waits only for this worker's calls and for those to it.
  void Shutdown(std::chrono::milliseconds timeout = {});
  // Fails what is pending, and waits only for the functions that are running. Destroying does too.
  void Stop();

  bool has_stopped() const;
  int32_t self() const;
  // By id. Only for a job of fixed size.
  const std::vector<std::string>& names() const;
  // The names of those that are in the job now, by id.
  std::map<int32_t, std::string> workers() const;
  int32_t Find(std::string_view name) const;
  Counts counts() const;

  Future Call(int32_t worker, std::string function, Message arguments, Timeout timeout = {});
  // As Call, but the result stays on that worker.
  Ref Remote(int32_t worker, std::string function, Message arguments, Timeout timeout = {});
  Ref Own(std::shared_ptr<const Value> value);

 private:
  friend class Context;
  std::shared_ptr<detail::Worker> worker_;
};

}  // namespace plait::rpc

#endif  // PLAIT_RPC_HPP_
