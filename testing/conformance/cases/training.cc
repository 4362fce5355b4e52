#include <cmath>
#include <cstring>
#include <random>

#include "plait/ddp.hpp"
#include "testing/conformance/cases/support.h"

namespace plait::conformance {
namespace {

using ddp::Parameter;
using ddp::Reducer;
using Floats = std::vector<float>;

Reducer MakeReducer(const Group& group, std::vector<Parameter> parameters) {
  if (accelerator == nullptr) return {group, std::move(parameters), {.bucket_bytes = 64}};
  return {group, std::move(parameters), {64, &accelerator->provider(), accelerator->device()}};
}

void* Stream() { return accelerator != nullptr ? accelerator->stream() : nullptr; }

void Copy(void* to, const void* from, uint64_t bytes) {
  if (accelerator == nullptr) return void(std::memcpy(to, from, bytes));
  accelerator->Copy(to, from, bytes, Stream());
  accelerator->Finish(Stream());
}

template <typename T = float>
std::vector<T> Read(const void* data, size_t count) {
  std::vector<T> values(count);
  Copy(values.data(), data, count * sizeof(T));
  return values;
}

template <typename T = float>
void Give(Reducer& reducer, size_t parameter, const std::vector<T>& gradient) {
  Copy(reducer.gradient(parameter).get(), gradient.data(), gradient.size() * sizeof(T));
  reducer.Ready(parameter, Stream());
}

float First(const Reducer& reducer, size_t parameter) {
  return Read(reducer.gradient(parameter).get(), 1)[0];
}

Floats Random(size_t count, float spread, std::mt19937_64& random) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution(-spread, spread)(random);
  return values;
}

// One hidden layer, which learns the sine of its first input by SGD with momentum.
struct Network {
  static constexpr size_t kInputs = 40;
  static constexpr size_t kHidden = 250;
  using Tensors = std::array<Floats, 3>;  // Hidden weights, hidden biases and output weights.

  static Tensors Zeros() { return {Floats(kHidden * kInputs), Floats(kHidden), Floats(kHidden)}; }

  explicit Network(uint64_t seed) {
    std::mt19937_64 random(seed);
    for (Floats& each : weights) each = Random(each.size(), 0.1F, random);
  }

  Tensors Gradients(std::span<const Floats> batch) const {
    Tensors gradients = Zeros();
    for (const Floats& input : batch) {
      Floats hidden(kHidden);
      float error = -std::sin(input[0]);
      for (size_t h = 0; h < kHidden; ++h) {
        hidden[h] = std::tanh(std::inner_product(input.begin(), input.end(),
                                                 &weights[0][h * kInputs], weights[1][h]));
        error += weights[2][h] * hidden[h];
      }
      error /= static_cast<float>(batch.size());
      for (size_t h = 0; h < kHidden; ++h) {
        const float back = error * weights[2][h] * (1 - hidden[h] * hidden[h]);
        for (size_t i = 0; i < kInputs; ++i) gradients[0][h * kInputs + i] += back * input[i];
        gradients[1][h] += back;
        gradients[2][h] += error * hidden[h];
      }
    }
    return gradients;
  }

  void Step(size_t tensor, const Floats& gradient) {
    for (size_t i = 0; i < gradient.size(); ++i) {
      velocity[tensor][i] = 0.9F * velocity[tensor][i] + gradient[i];
      weights[tensor][i] -= 0.01F * velocity[tensor][i];
    }
  }

  Tensors weights = Zeros();
  Tensors velocity = Zeros();
};

void BroadcastWeights(Reducer& reducer, Network& network) {
  std::vector<Values<float>> placed;
  std::vector<std::span<std::byte>> spans;
  for (const Floats& each : network.weights) {
    spans.push_back(
        std::as_writable_bytes(std::span(placed.emplace_back(each).data(), each.size())));
  }
  reducer.Broadcast(spans, Stream());
  for (size_t i = 0; i < placed.size(); ++i) network.weights[i] = placed[i].Read();
}

CONFORMANCE_TEST(DDP_1, TracksOneProcess) {
  constexpr size_t kShare = 2;
  constexpr float kTolerance = 1e-5F;
  Network alone(rank.seed());
  Network replica(rank.seed() + rank.number());
  std::vector<Parameter> parameters;
  for (const Floats& each : replica.weights) {
    parameters.push_back({"weights", PLAIT_FLOAT32, each.size()});
  }
  Reducer reducer = MakeReducer(rank.world(), parameters);
  BroadcastWeights(reducer, replica);

  std::mt19937_64 random(rank.seed());
  const size_t batch_size = kShare * rank.size();
  std::vector<Floats> data(5 * batch_size);
  for (Floats& input : data) input = Random(Network::kInputs, 1, random);
  for (size_t step = 0; step < 20; ++step) {
    if (step % 5 == 0) std::ranges::shuffle(data, random);
    const auto batch = std::span(data).subspan(step % 5 * batch_size, batch_size);
    const Network::Tensors whole = alone.Gradients(batch);
    const Network::Tensors own = replica.Gradients(batch.subspan(kShare * rank.number(), kShare));
    for (const size_t i : {2, 0, 1}) Give(reducer, i, own[i]);
    reducer.Finish(Stream());
    for (size_t i = 0; i < whole.size(); ++i) {
      alone.Step(i, whole[i]);
      replica.Step(i, Read(reducer.gradient(i).get(), whole[i].size()));
    }
  }

  std::string bits;
  for (size_t tensor = 0; tensor < parameters.size(); ++tensor) {
    const Floats& weights = replica.weights[tensor];
    for (size_t i = 0; i < weights.size(); ++i) {
      ASSERT_NEAR(weights[i], alone.weights[tensor][i], kTolerance)
          << "after training, element " << i << " of tensor " << tensor
          << " is far from that of one process";
    }
    bits.append(reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float));
  }
  if (rank.number() == 0) rank.SetKey("weights", bits);
  EXPECT_TRUE(rank.WaitForKey("weights") == bits) << "the weights differ from rank 0's";
}

CONFORMANCE_TEST(DDP_2, UnusedAmendedAndSparseGradients) {
  enum : size_t { kByOne, kWide, kByNone, kAmended, kFrozen, kSparse };
  Reducer reducer = MakeReducer(rank.world(), {{"by one", PLAIT_FLOAT32, 20},
                                               {"wide", PLAIT_FLOAT64, 9},
                                               {"by none", PLAIT_FLOAT32, 20},
                                               {"amended", PLAIT_FLOAT32, 1},
                                               {.name = "frozen", .count = 1, .frozen = true},
                                               {.name = "sparse", .count = 200, .row = 2}});
  const auto size = static_cast<float>(rank.size());
  const Values<int64_t> indices({rank.number()});
  const Values<float> values({1, 2});
  for (int step = 0; step < 3; ++step) {
    const bool is_chosen = rank.number() == step % rank.size();
    if (is_chosen) Give(reducer, kByOne, Floats(20, size));
    Give(reducer, kAmended, {1});
    Give(reducer, kWide, std::vector<double>(9, rank.number()));
    for (const size_t i : {kAmended, kFrozen}) {
      if (!is_chosen || step == 0) continue;
      reducer.Amend(i, [&, i] {
        const float sum = First(reducer, i) + size;
        Copy(reducer.gradient(i).get(), &sum, sizeof(sum));
      });
    }
    reducer.Ready(kSparse, {is_chosen ? 1U : 0U, indices.data(), values.data()}, Stream());
    reducer.Finish(Stream());

    EXPECT_NEAR(First(reducer, kByOne), 1, 1e-6) << "a gradient that one rank gave is wrong";
    EXPECT_NEAR(Read<double>(reducer.gradient(kWide).get(), 9)[8], (size - 1) / 2, 1e-12)
        << "a float64 gradient is wrong";
    EXPECT_NEAR(First(reducer, kAmended), step == 0 ? 1 : 2, 1e-6)
        << "an amended gradient is wrong";
    EXPECT_TRUE(reducer.used(kByOne) && !reducer.used(kByNone))
        << "the ranks' record of which parameters were used is wrong";
    ASSERT_EQ(reducer.used(kFrozen), step != 0)
        << "a frozen parameter should count as used just when it was amended";
    if (step != 0)
      EXPECT_NEAR(First(reducer, kFrozen), 1, 1e-6)
          << "a frozen parameter's amended gradient is wrong";
    const ddp::Rows rows = reducer.rows(kSparse);
    ASSERT_EQ(rows.count, 1) << "a sparse gradient has the wrong number of rows";
    EXPECT_EQ(Read<int64_t>(rows.indices, 1)[0], step % rank.size())
        << "a sparse gradient has the wrong index";
    EXPECT_EQ(Read(rows.values, 2), Floats({1, 2})) << "a sparse gradient has the wrong values";
  }
}

CONFORMANCE_TEST(DDP_3, RanksJoin, .fewest_ranks = 2) {
  Reducer reducer = MakeReducer(rank.world(), {{"weights", PLAIT_FLOAT32, 5}});
  for (const bool by_size : {true, false}) {
    reducer.set_uneven(by_size ? ddp::Uneven::kDivideBySize : ddp::Uneven::kDivideByActive);
    const Values<int32_t> buffer({rank.number()});
    const std::array buffers{std::as_writable_bytes(std::span(buffer.data(), 1))};
    // Rank R has R batches.
    int step = 0;
    const auto finish = [&] {
      reducer.Finish(Stream());
      const int active = rank.size() - ++step;
      EXPECT_NEAR(First(reducer, 0), by_size ? 1.0 * active / rank.size() : 1, 1e-6)
          << "a gradient is wrong after some ranks have run out of batches";
    };
    while (step < rank.number()) {
      reducer.Broadcast(buffers, Stream());
      Give(reducer, 0, Floats(5, 1));
      finish();
    }
    for (ddp::Turn turn{}; (turn = reducer.Join()) != ddp::Turn::kEnd;) {
      turn == ddp::Turn::kFinish ? finish() : reducer.Broadcast(buffers, Stream());
    }
    EXPECT_EQ(step, rank.size() - 1) << "a rank that joined took part in the wrong number of steps";
    EXPECT_EQ(buffer.Read()[0], 1) << "a buffer was not broadcast from the first rank with a batch";

    const Values<int32_t> model({rank.number()});
    reducer.Broadcast(std::array{std::as_writable_bytes(std::span(model.data(), 1))}, Stream());
    EXPECT_EQ(model.Read()[0], rank.size() - 1)
        << "the model was not broadcast from the rank that trained longest";
  }
}

CONFORMANCE_TEST(DDP_4, SurvivorsTrainOn, .fewest_ranks = 2) {
  Reducer reducer =
      MakeReducer(rank.world(), {{"last", PLAIT_FLOAT32, 20}, {"first", PLAIT_FLOAT32, 70001}});
  const auto step = [&] {
    Give(reducer, 1, Floats(70001, 1));
    if (rank.number() == 0 && reducer.steps() == 2) rank.Die();
    Give(reducer, 0, Floats(20, static_cast<float>(rank.number())));
    reducer.Finish(Stream());
  };
  step();
  step();
  rank.StoreBarrier("trained");
  EXPECT_TRUE(FailsWith(step, PLAIT_ERROR_PEER_LOST, {"rank 0 died"}));
  const Group survivors = rank.world().Shrink();
  EXPECT_FALSE(reducer.Recover(survivors, Stream()))
      << "the survivors took an unfinished step for a whole one";
  EXPECT_EQ(reducer.steps(), 2) << "the survivors count the wrong number of whole steps";
  step();
  EXPECT_NEAR(First(reducer, 0), rank.size() / 2.0, 1e-5)
      << "the survivors' next gradient is wrong";
}

}  // namespace
}  // namespace plait::conformance
