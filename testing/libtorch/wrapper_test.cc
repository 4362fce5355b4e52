// The C++ wrapper's own part. pytorch/tests has the rest, which it shares with plait.ddp.
#include <c10/core/CPUAllocator.h>
#include <torch/nn/modules/embedding.h>

#include "plait/libtorch/ddp.hpp"
#include "testing/harness/errors.h"
#include "testing/harness/ranks.h"

namespace plait::libtorch {
namespace {

struct Model : torch::nn::Module {
  explicit Model(float start)
      : scale(register_parameter("scale", at::full({1}, start))),
        mark(register_buffer("mark", at::full({1}, start))),
        table(register_module(
            "table", torch::nn::Embedding(torch::nn::EmbeddingOptions(4, 1).sparse(true)))) {}

  // A negative row uses no parameter.
  std::tuple<int, std::vector<at::Tensor>> forward(int64_t row) {
    const at::Tensor input = at::full({1}, row, at::kFloat).requires_grad_();
    return {0, {row < 0 ? input * 2 : scale * input + table(at::tensor(row))[0]}};
  }

  at::Tensor scale;
  at::Tensor mark;
  torch::nn::Embedding table;
};

using Wrapped = DistributedDataParallel<std::shared_ptr<Model>>;

void Backward(Wrapped& model, int64_t row) { std::get<1>(model.forward(row))[0].backward(); }

void OnRanks(const Options& options, const std::function<void(Group&, Wrapped&, Model&)>& body) {
  EXPECT_TRUE(plait::testing::RunRanks(2, [&](const GroupConfig& config) {
    Group group = Group::Create(config);
    Wrapped model(std::make_shared<Model>(config.rank + 1), group, options);
    body(group, model, *model.module());
  }));
}

TEST(Wrapper, AveragesDenseAndSparseGradients) {
  OnRanks({.compression = at::kBFloat16}, [](Group& group, Wrapped& model, Model& inner) {
    EXPECT_EQ(inner.scale.item<float>() + inner.mark.item<float>(), 2);
    if (group.rank() == 0) {
      const auto accumulating = model.no_sync();
      Backward(model, 1);
    } else {
      const at::NoGradGuard evaluating;
      model.forward(0);
    }
    Backward(model, group.rank() == 0 ? 3 : -1);
    EXPECT_EQ(model.steps(), 1);
    EXPECT_EQ(inner.scale.grad().item<float>(), 2);
    EXPECT_TRUE(inner.table->weight.grad().values().equal(at::full({2, 1}, 0.5)));
    EXPECT_GT(model.timings().communication.count(), 0);
  });
}

TEST(Wrapper, KeepsTheProgramsGradientUnlessAskedForViews) {
  const c10::Allocator* const allocator = c10::GetCPUAllocator();
  for (const bool as_views : {false, true}) {
    OnRanks({.gradient_as_bucket_view = as_views}, [&](Group& group, Wrapped& model, Model& inner) {
      const at::Tensor own = inner.scale.mutable_grad() = at::zeros({1});
      Backward(model, 1 + 2 * group.rank());
      EXPECT_EQ(inner.scale.grad().item<float>(), 2);
      EXPECT_EQ(inner.scale.grad().is_same(own), !as_views);
      EXPECT_EQ(c10::GetCPUAllocator() == allocator, !as_views);
    });
  }
}

TEST(Wrapper, JoinsAndRecovers) {
  OnRanks({}, [](Group& group, Wrapped& model, Model& inner) {
    model.set_uneven(ddp::Uneven::kDivideByActive);
    float seen = 0;
    const auto step = [&] { seen = inner.scale.grad().item<float>(); };
    if (group.rank() == 1) {
      Backward(model, 3);
      step();
      inner.mark.fill_(7);
    }
    model.Join(step);
    EXPECT_EQ(seen, 3);
    EXPECT_EQ(inner.mark.item<float>(), 7);

    group.Barrier();
    if (group.rank() == 1) return;
    EXPECT_TRUE(
        plait::testing::FailsWith([&] { Backward(model, 1); }, PLAIT_ERROR_PEER_LOST, {"rank 1"}));
    group = group.Shrink();
    EXPECT_FALSE(model.Recover(group));
    Backward(model, 2);
    EXPECT_EQ(inner.scale.grad().item<float>(), 2);
  });
}

}  // namespace
}  // namespace plait::libtorch
