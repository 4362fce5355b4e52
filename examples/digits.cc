// Trains a classifier of handwritten digits, with each rank on its share of every batch.
//
//   zcat SITE_PACKAGES/sklearn/datasets/data/digits.csv.gz > digits.csv
//   plait run -n 2 --restart=10 -- ./digits digits.csv
//
// Kill any rank: the others train on, and take in its replacement.
//
// The data comes with scikit-learn: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
// Digits", UCI Machine Learning Repository, 1998.
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "plait/libtorch/ddp.hpp"

namespace {

constexpr int kBatch = 48;
constexpr int kHeldOut = 357;
constexpr int kPixels = 64;

// Each row has the pixels, and then the digit.
at::Tensor ReadTable(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path);
  std::vector<float> values;
  int64_t rows = 0;
  for (std::string line; std::getline(file, line);) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    values.insert(values.end(), std::istream_iterator<float>(fields), {});
    if (std::ssize(values) == ++rows * (kPixels + 1)) continue;
    throw std::runtime_error(path + ":" + std::to_string(rows) + ": expected 65 numbers");
  }
  if (rows <= kHeldOut) throw std::runtime_error(path + " has too few rows");
  return at::tensor(values).view({rows, kPixels + 1});
}

using Model = plait::libtorch::DistributedDataParallel<torch::nn::Sequential>;

// After a change of members, brings every rank up to date, its momentum included.
void Regroup(Model& model, torch::optim::SGD& optimizer, const plait::Group& world) {
  using State = torch::optim::SGDParamState;
  const std::vector<at::Tensor> parameters = model.module()->parameters();
  std::vector<at::Tensor> momenta;
  for (const at::Tensor& each : parameters) {
    const auto found = optimizer.state().find(each.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) continue;
    momenta.push_back(static_cast<State&>(*found->second).momentum_buffer());
  }
  const std::optional<std::vector<at::Tensor>> newer = model.Regroup(world, momenta);
  for (size_t i = 0; newer && i < newer->size(); ++i) {
    auto state = std::make_unique<State>();
    state->momentum_buffer((*newer)[i]);
    optimizer.state()[parameters[i].unsafeGetTensorImpl()] = std::move(state);
  }
}

bool IsLossOfARank(const plait::Error& error) {
  return error.status() == PLAIT_ERROR_PEER_LOST || error.status() == PLAIT_ERROR_TIMEOUT ||
         error.status() == PLAIT_ERROR_ABORTED;
}

void Train(const at::Tensor& table, int epochs) {
  // The same on every rank, so that they shuffle alike.
  at::manual_seed(0);
  at::set_num_threads(1);
  const at::Tensor shuffled = table.index({at::randperm(table.size(0))});
  const at::Tensor held_out = shuffled.slice(0, 0, kHeldOut);
  const at::Tensor training = shuffled.slice(0, kHeldOut);
  const auto images = [](const at::Tensor& rows) { return rows.slice(1, 0, kPixels) / 16; };
  const auto labels = [](const at::Tensor& rows) { return rows.select(1, kPixels).to(at::kLong); };
  namespace nn = torch::nn;
  nn::Sequential layers(nn::Linear(kPixels, 128), nn::ReLU(), nn::Linear(128, 10));
  torch::optim::SGD optimizer(layers->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  std::vector<at::Tensor> batches;  // Of row numbers.
  for (int epoch = 0; epoch < epochs; ++epoch) {
    std::ranges::copy(at::randperm(training.size(0)).split(kBatch), std::back_inserter(batches));
  }
  const size_t per_epoch = batches.size() / epochs;

  const char* const restarts = std::getenv("PLAIT_RESTART_COUNT");
  const bool is_replacement = restarts != nullptr && std::string_view(restarts) != "0";
  plait::Group world = is_replacement ? plait::Group(nullptr) : plait::Group::Create();
  Model model = is_replacement ? Model::Newcomer(layers) : Model(layers, world);
  if (is_replacement) {
    world = plait::Group::Join();
    std::fprintf(stderr, "joined the job\n");
  } else {
    world.Listen();
  }
  for (bool has_changed = is_replacement;;) {
    try {
      if (std::exchange(has_changed, false)) Regroup(model, optimizer, world);
      if (plait::Group grown = world.Admit()) {
        world = std::move(grown);
        has_changed = true;
        continue;
      }
      if (model.steps() == batches.size()) return;
      const at::Tensor batch = training.index({batches[model.steps()]});
      const at::Tensor share = batch.slice(0, world.rank(), {}, world.size());
      optimizer.zero_grad();
      // So that the average over the ranks is the batch's mean, even of unequal shares.
      const at::Tensor loss = at::cross_entropy_loss(model.forward(images(share)), labels(share),
                                                     {}, at::Reduction::Sum);
      (loss * world.size() / batch.size(0)).backward();
      optimizer.step();
    } catch (const plait::Error& error) {
      if (!IsLossOfARank(error)) throw;
      world = world.Shrink();
      has_changed = true;
      continue;
    }
    if (world.rank() != 0 || model.steps() % per_epoch != 0) continue;
    const at::NoGradGuard no_grad;
    const at::Tensor right = layers->forward(images(held_out)).argmax(1) == labels(held_out);
    std::printf("epoch %zu: held-out accuracy %.1f%% on %d ranks\n", model.steps() / per_epoch,
                100 * right.sum().item<double>() / kHeldOut, world.size());
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int epochs = argc == 3 ? std::stoi(argv[2]) : 20;
    if (argc < 2 || argc > 3 || epochs < 1) {
      throw std::runtime_error("give the path of digits.csv, and optionally the number of epochs");
    }
    Train(ReadTable(argv[1]), epochs);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "digits: %s\n", error.what());
    return 1;
  }
}
