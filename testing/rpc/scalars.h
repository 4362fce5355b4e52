// The least autograd there can be, so that the suite needs no framework: products of numbers.
#pragma once

#include <atomic>

#include "plait/autograd.hpp"

namespace plait::testing {

struct ScalarNode {
  double value = 0;
  std::vector<std::shared_ptr<ScalarNode>> factors{};
  std::optional<rpc::Port> port{};
  std::function<void()> in_backward{};  // Runs once the node has its whole gradient.
  bool is_freed = false;
};
using Scalar = std::shared_ptr<ScalarNode>;

inline Scalar Number(double value) { return std::make_shared<ScalarNode>(value); }
inline Scalar Times(const Scalar& left, const Scalar& right) {
  return std::make_shared<ScalarNode>(left->value * right->value, std::vector{left, right});
}
inline Scalar ScalarOf(const rpc::Variable& variable) {
  return std::static_pointer_cast<ScalarNode>(variable);
}

inline rpc::Tensor Pack(const Scalar& scalar) {
  return {{scalar, &scalar->value}, sizeof(double), "", scalar};
}
inline Scalar Unpack(const rpc::Tensor& tensor) {
  return tensor.variable ? ScalarOf(tensor.variable)
                         : Number(*static_cast<double*>(tensor.data.get()));
}

class ScalarPass final : public rpc::LocalPass {
 public:
  std::vector<rpc::Port> Reach(std::span<const rpc::Variable> roots) override {
    std::vector<rpc::Port> ports;
    for (const rpc::Variable& root : roots) CountUse(ScalarOf(root), ports);
    return ports;
  }

  void Run(std::span<const rpc::Variable> losses, std::span<const std::vector<rpc::Variable>> sent,
           bool retain_graph, rpc::Boundary& boundary) override {
    retains_ = retain_graph;
    for (const rpc::Variable& loss : losses) Give(ScalarOf(loss), 1, boundary);
    for (size_t left = sent.size(); left != 0; --left) {
      const auto [message, gradients] = boundary.Await();
      for (size_t i = 0; i < gradients.size(); ++i) {
        Give(ScalarOf(sent[message][i]), ScalarOf(gradients[i])->value, boundary);
      }
    }
  }

 private:
  struct Sum {
    int missing = 0;  // The uses whose gradients have yet to come.
    double gradient = 0;
  };

  void CountUse(const Scalar& node, std::vector<rpc::Port>& ports) {
    if (sums_[node].missing++ != 0) return;
    if (node->port) ports.push_back(*node->port);
    for (const Scalar& factor : node->factors) CountUse(factor, ports);
  }

  void Give(const Scalar& node, double gradient, rpc::Boundary& boundary) {
    Sum& sum = sums_.at(node);
    sum.gradient += gradient;
    if (--sum.missing != 0) return;
    if (node->in_backward) node->in_backward();
    if (node->port) return boundary.Return(*node->port, Number(sum.gradient));
    if (node->factors.empty()) return boundary.Accumulate(node.get(), node, Number(sum.gradient));
    if (node->is_freed) throw Error(PLAIT_ERROR_INVALID, "the graph is freed; use retain_graph");
    if (!retains_) node->is_freed = true;
    for (const int side : {0, 1}) {
      Give(node->factors[side], sum.gradient * node->factors[1 - side]->value, boundary);
    }
  }

  std::map<Scalar, Sum> sums_;
  bool retains_ = false;
};

class ScalarEngine final : public rpc::Engine {
 public:
  std::unique_ptr<rpc::LocalPass> BeginPass() override { return std::make_unique<ScalarPass>(); }
  rpc::Variable Receive(const rpc::Tensor& tensor, const rpc::Port& port) override {
    const Scalar received = Unpack(tensor);
    received->port = port;
    return received;
  }
  rpc::Variable Add(const rpc::Variable& /*leaf*/, const rpc::Variable& sum,
                    rpc::Variable more) override {
    return Number((sum ? ScalarOf(sum)->value : 0) + ScalarOf(more)->value);
  }
  rpc::Tensor Export(const rpc::Variable& gradient) override {
    ++exported;
    return {Pack(ScalarOf(gradient)).data, sizeof(double)};
  }
  rpc::Variable Import(const rpc::Tensor& tensor) override { return Unpack(tensor); }

  std::atomic<int> exported = 0;
};

}  // namespace plait::testing
