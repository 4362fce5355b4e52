// Backward passes that follow calls between workers. docs/rpc.md explains it.
#ifndef PLAIT_AUTOGRAD_HPP_
#define PLAIT_AUTOGRAD_HPP_

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "plait/rpc.hpp"

namespace plait::rpc {

// Where a received tensor came from. An engine keeps it, and need not look inside.
struct Port {
  int32_t worker;
  uint64_t context;
  uint64_t message;
  uint64_t index;
};

struct Gradient {
  Variable leaf;
  Variable gradient;
};
using Gradients = std::map<const void*, Gradient>;  // By a key that the engine gives each leaf.

// How a LocalPass exchanges gradients with other workers. Any call may throw to end the pass.
class Boundary {
 public:
  struct Arrival {
    size_t message;                   // Its place in the `sent` of LocalPass::Run.
    std::vector<Variable> gradients;  // One for each of its variables there, or null.
  };

  // Waits for the gradients of any sent message. Call it once for each message, and only when
  // nothing else can run, since another worker may be waiting for a Return.
  virtual Arrival Await() = 0;
  // Gives the whole gradient of a received tensor, or null. Call it once for each port reached.
  virtual void Return(const Port& port, Variable gradient) = 0;
  // Adds to a leaf's gradient in the context.
  virtual void Accumulate(const void* key, const Variable& leaf, Variable gradient) = 0;

 protected:
  ~Boundary() = default;
};

// One worker's part of one backward pass. Its methods are called in this order, one at a time.
class LocalPass {
 public:
  virtual ~LocalPass() = default;
  // The ports of the received tensors that `roots` depend on, except those that an earlier call
  // returned. Must not block, or run the program's code.
  virtual std::vector<Port> Reach(std::span<const Variable> roots) = 0;
  // Runs each reached node once, when it has its whole gradient. `losses` and `sent`, which has a
  // list for each message, together are the roots that Reach was given.
  virtual void Run(std::span<const Variable> losses, std::span<const std::vector<Variable>> sent,
                   bool retain_graph, Boundary& boundary) = 0;
  // This worker has all its gradients. It may block, and change them.
  virtual void Finish(Gradients& /*gradients*/) {}
};

// A framework's autograd. plait/libtorch/rpc.hpp has libtorch's.
class Engine {
 public:
  virtual ~Engine() = default;
  virtual std::unique_ptr<LocalPass> BeginPass() = 0;
  // False where this thread has turned gradients off. No gradient then passes through its calls.
  virtual bool IsRecording() { return true; }
  // What the context keeps of a sent tensor's variable, until the context ends.
  virtual Variable Send(const Variable& variable) { return variable; }
  // The variable of a received tensor. Must not block.
  virtual Variable Receive(const Tensor& tensor, const Port& port) = 0;

  // These are for gradients. `sum` may be null, and may be changed in place.
  virtual Variable Add(const Variable& leaf, const Variable& sum, Variable more) = 0;
  virtual Tensor Export(const Variable& gradient) = 0;
  virtual Variable Import(const Tensor& tensor) = 0;
};

// A distributed autograd context. It records its thread's calls, and all calls that those cause.
// Destroying it, which must happen on the same thread, releases the records on every worker.
class Context {
 public:
  explicit Context(const Agent& agent);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  uint64_t id() const { return id_; }

  // This thread's context, also within a function that was called in one. 0 if there is none.
  static uint64_t Current();
  // Returns once every worker has its gradients. Any worker that has the context may start it.
  static void Backward(const Agent& agent, uint64_t id, const std::vector<Variable>& losses,
                       bool retain_graph = false);
  // The gradients that are on this worker.
  static Gradients GradientsOf(const Agent& agent, uint64_t id);

 private:
  std::shared_ptr<detail::Worker> worker_;
  uint64_t id_;
};

}  // namespace plait::rpc

#endif  // PLAIT_AUTOGRAD_HPP_
