#include "local_pass.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "plait/libtorch/replica.hpp"

namespace plait::libtorch::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;

// An edge to a new node. Which smart pointer holds a node depends on libtorch's version.
template <typename Derived, typename Pointer = decltype(Edge::function), typename... Arguments>
Edge EdgeToNew(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return {Pointer(std::make_shared<Derived>(std::forward<Arguments>(arguments)...)), 0};
  } else {
    return {Pointer(c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...)), 0};
  }
}

// The engine runs only the nodes that lead to a requested gradient. So every pass requests this
// node's, and RecvNode and CallbackNode have an edge to it. It never runs itself.
struct SinkNode final : Node {
  SinkNode() { add_input_metadata(undefined_input()); }
  std::string name() const override { return "RpcSink"; }
  Tensors apply(Tensors&& /*gradients*/) override { return {}; }

  static const Edge& Shared() {
    static const auto* const edge = new Edge(EdgeToNew<SinkNode>());
    return *edge;
  }
};

// The pass that this thread's engine is running, if any.
struct RunningPass {
  rpc::Boundary* boundary = nullptr;
  int graph_task = -1;  // A nested local pass has another id.
};
thread_local RunningPass running_pass;

// The grad_fn of a received tensor.
struct RecvNode final : Node {
  RecvNode(const at::Tensor& tensor, const rpc::Port& from)
      : Node(UINT64_MAX, {SinkNode::Shared()}), port(from) {
    add_input_metadata(tensor);
  }
  std::string name() const override { return "ReceivedByRpc"; }
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(
        running_pass.boundary != nullptr &&
            running_pass.graph_task == torch::autograd::get_current_graph_task_id(),
        "this gradient must go to another worker; use the backward pass of its autograd context");
    running_pass.boundary->Return(port, WithoutEdge(std::move(gradients[0])));
    return {at::Tensor()};
  }

  const rpc::Port port;
};

// Outputs what `produce` returns. Of the nodes that are ready, the engine runs the one
// with the highest sequence number, and this has the lowest.
struct CallbackNode final : Node {
  using Produce = std::function<Tensors(edge_list& edges)>;

  CallbackNode(const at::Tensor& seed, edge_list edges, Produce function)
      : Node(0, std::move(edges)), produce(std::move(function)) {
    add_input_metadata(seed);
  }
  std::string name() const override { return "DistributedBackward"; }
  Tensors apply(Tensors&& /*gradients*/) override { return produce(next_edges()); }

  const Produce produce;
};

class LocalPass final : public rpc::LocalPass {
 public:
  std::vector<rpc::Port> Reach(std::span<const rpc::Variable> roots) override {
    std::vector<rpc::Port> ports;
    std::vector<const Edge*> stack;
    for (const rpc::Variable& root : roots) stack.push_back(&Unwrap(root).edge);
    while (!stack.empty()) {
      const Edge& edge = *stack.back();
      stack.pop_back();
      Node* const node = edge.function.get();
      if (node == nullptr || !seen_.insert(node).second) continue;
      // A thread's first node has 0, and would tie with the CallbackNodes.
      if (node->sequence_nr() == 0) node->set_sequence_nr(1);
      const bool is_leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node) != nullptr;
      InspectHooks(*node, is_leaf);
      if (is_leaf) leaves_.push_back(edge);
      if (const auto* const received = dynamic_cast<RecvNode*>(node)) {
        ports.push_back(received->port);
        continue;
      }
      for (const Edge& next : node->next_edges()) stack.push_back(&next);
    }
    return ports;
  }

  void Run(std::span<const rpc::Variable> losses, std::span<const std::vector<rpc::Variable>> sent,
           bool retain_graph, rpc::Boundary& boundary) override {
    const c10::InferenceMode ordinary(false);
    const at::NoGradGuard no_grad;
    // Otherwise a device's thread could queue a node for this thread while it is blocked. The
    // InferenceMode guard restores the setting.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    const auto restore = c10::make_scope_exit([outer = running_pass] { running_pass = outer; });
    const at::Tensor seed = at::zeros({});

    const Edge start = EdgeToNew<CallbackNode>(seed, EdgesOf(losses), [&](edge_list&) {
      running_pass = {&boundary, torch::autograd::get_current_graph_task_id()};
      Tensors gradients;
      for (const rpc::Variable& loss : losses) {
        gradients.push_back(at::ones_like(Unwrap(loss).tensor));
      }
      gradients.resize(losses.size() + 1 + sent.size());
      return gradients;
    });
    // Messages come in any order, so each of these nodes takes the edges of whichever is next. The
    // engine counted each edge once when it began, and follows a node's edges only after its run.
    const auto await = [&](edge_list& edges) {
      const rpc::Boundary::Arrival arrival = boundary.Await();
      edges = EdgesOf(sent[arrival.message]);
      Tensors gradients(edges.size());
      for (size_t i = 0; i < arrival.gradients.size(); ++i) {
        if (arrival.gradients[i]) gradients[i] = Unwrap(arrival.gradients[i]).tensor;
      }
      return gradients;
    };
    edge_list waiting;
    for (const std::vector<rpc::Variable>& message : sent) {
      waiting.push_back(EdgeToNew<CallbackNode>(seed, EdgesOf(message), await));
      start.function->add_next_edge(waiting.back());
    }
    // A failure leaves these nodes in this thread's queue, where they would keep the graph alive.
    const auto unlink = c10::make_scope_exit([&] {
      for (const Edge& edge : waiting) edge.function->next_edges().clear();
    });
    Tensors gradients = Execute(start, seed, retain_graph, leaves_);

    if (!has_leaf_hooks_) return Accumulate(gradients, boundary);
    // Hooks expect to be called by the engine, which also takes over a Python hook's exception.
    const auto accumulate = [&](edge_list&) {
      Accumulate(gradients, boundary);
      return Tensors(1);
    };
    Execute(EdgeToNew<CallbackNode>(seed, EdgesOf({}), accumulate), seed, false, {});
  }

  void Finish(rpc::Gradients& gradients) override {
    // Every rank must average its models in the same order, whichever it met first.
    std::ranges::sort(replicas_, {}, [](const auto& replica) { return replica->index(); });
    for (const std::shared_ptr<Replica>& replica : replicas_) {
      std::map<const void*, at::Tensor> averages;
      replica->Average([&](const at::Tensor& parameter) -> at::Tensor& {
        const auto [average, is_new] = averages.try_emplace(parameter.unsafeGetTensorImpl());
        const auto own = gradients.find(average->first);
        if (is_new && own != gradients.end()) average->second = Unwrap(own->second.gradient).tensor;
        return average->second;
      });
      for (const at::Tensor& parameter : replica->parameters()) {
        const void* const key = parameter.unsafeGetTensorImpl();
        const at::Tensor& average = averages[key];
        if (average.defined()) gradients[key] = {WithoutEdge(parameter), WithoutEdge(average)};
      }
    }
  }

 private:
  // The edge to the SinkNode comes last.
  static edge_list EdgesOf(std::span<const rpc::Variable> variables) {
    edge_list edges;
    for (const rpc::Variable& variable : variables) edges.push_back(Unwrap(variable).edge);
    edges.push_back(SinkNode::Shared());
    return edges;
  }

  // Returns the gradients of `leaves`, whose `.grad` it leaves alone.
  static Tensors Execute(const Edge& root, const at::Tensor& seed, bool retain_graph,
                         edge_list leaves) {
    leaves.push_back(SinkNode::Shared());
    // Bypasses Python's override, which would leave an exception set on this thread.
    try {
      return torch::autograd::Engine::get_default_engine().Engine::execute(
          {root}, {seed}, retain_graph, false, false, leaves);
    } catch (const c10::Error& error) {
      throw std::runtime_error(error.what_without_backtrace());
    }
  }

  // Replaces the AccumulateGrad nodes. Their hooks run as in PyTorch's distributed autograd.
  void Accumulate(Tensors& gradients, rpc::Boundary& boundary) const {
    for (size_t i = 0; i < leaves_.size(); ++i) {
      auto& node = static_cast<torch::autograd::AccumulateGrad&>(*leaves_[i].function);
      Tensors inputs(1);
      inputs[0] = std::move(gradients[i]);
      for (const auto& hook : node.pre_hooks()) inputs = (*hook)(inputs);
      if (inputs[0].defined()) {
        // With no other reference to it, the gradient need not be copied.
        boundary.Accumulate(node.variable.unsafeGetTensorImpl(), WithoutEdge(node.variable),
                            WithoutEdge(has_leaf_hooks_ ? inputs[0] : std::move(inputs[0])));
      }
      for (const auto& hook : node.post_hooks()) {
        if (dynamic_cast<ReplicaHook*>(hook.get()) == nullptr) (*hook)({}, inputs);
      }
    }
  }

  void InspectHooks(const Node& node, bool is_leaf) {
    if (is_leaf && !node.pre_hooks().empty()) has_leaf_hooks_ = true;
    for (const auto& hook : node.post_hooks()) {
      if (const auto* const own = dynamic_cast<const ReplicaHook*>(hook.get())) {
        const std::shared_ptr<Replica> replica = own->replica.lock();
        if (replica && std::ranges::count(replicas_, replica) == 0) replicas_.push_back(replica);
      } else if (is_leaf) {
        if (dynamic_cast<torch::autograd::utils::LambdaPostHook*>(hook.get()) != nullptr) {
          throw Error(PLAIT_ERROR_UNSUPPORTED,
                      "a parameter has the hook that PyTorch's DistributedDataParallel sets, and "
                      "its gradient would not be averaged; use Plait's");
        }
        has_leaf_hooks_ = true;
      }
    }
  }

  std::unordered_set<Node*> seen_;
  edge_list leaves_;
  bool has_leaf_hooks_ = false;  // Besides the tensors' own, which the engine runs.
  std::vector<std::shared_ptr<Replica>> replicas_;
};

}  // namespace

void AttachRecvNode(const at::Tensor& tensor, const rpc::Port& port) {
  torch::autograd::impl::set_gradient_edge(tensor, EdgeToNew<RecvNode>(tensor, port));
}

std::unique_ptr<rpc::LocalPass> MakeLocalPass() { return std::make_unique<LocalPass>(); }

}  // namespace plait::libtorch::detail
