// After a change of members, copies the state of the rank that is furthest on to those behind it.
#include <algorithm>

#include "plait/libtorch/ddp.hpp"

namespace plait::libtorch::detail {
namespace {

// Each tensor's type, whether it is on the host, its number of dimensions, and its sizes.
std::vector<int64_t> Outline(const Tensors& tensors) {
  std::vector<int64_t> words;
  for (const at::Tensor& each : tensors) {
    TORCH_CHECK_VALUE(each.defined() && each.layout() == at::kStrided,
                      "Regroup takes only dense tensors that are defined");
    words.insert(words.end(),
                 {static_cast<int64_t>(each.scalar_type()), each.is_cpu() ? 1 : 0, each.dim()});
    words.insert(words.end(), each.sizes().begin(), each.sizes().end());
  }
  return words;
}

// Returns new copies of the root's tensors on a rank that `keeps` them, and nothing on the others.
Tensors BroadcastCopies(const Group& group, int32_t root, const Tensors& own, bool keeps,
                        c10::Device device) {
  const bool is_root = group.rank() == root;
  std::vector<int64_t> words = is_root ? Outline(own) : std::vector<int64_t>();
  uint64_t count = words.size();
  group.Run(Broadcast(&count, 1, root));
  words.resize(count);
  group.Run(Broadcast(words.data(), count, root));
  Tensors copies;
  for (size_t at = 0, number = 0; at < words.size(); ++number) {
    const auto type = static_cast<at::ScalarType>(words.at(at++));
    const c10::Device place = words.at(at++) != 0 ? at::kCPU : device;
    std::vector<int64_t> sizes(words.at(at++));
    for (int64_t& size : sizes) size = words.at(at++);
    const at::Tensor tensor = is_root ? own[number].cpu().contiguous() : at::empty(sizes, type);
    group.Run(Broadcast(static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), root));
    if (keeps) copies.push_back(tensor.to(place));
  }
  return copies;
}

}  // namespace

std::optional<Tensors> CatchUp(Replica& replica, const Group& group, bool is_newcomer,
                               const Tensors& buffers, const Tensors& state) {
  const at::NoGradGuard no_grad;
  const int64_t own = is_newcomer ? -1 : static_cast<int64_t>(replica.steps());
  std::vector<int64_t> steps(group.size());
  group.Run(Allgather(&own, steps.data(), 1));
  const auto furthest = std::ranges::max_element(steps);
  if (*furthest < 0) {
    throw Error(PLAIT_ERROR_NOT_FOUND,
                "every rank that had the training state is lost, and only newcomers are left; "
                "start the job again, from a checkpoint");
  }
  const auto root = static_cast<int32_t>(furthest - steps.begin());
  const bool is_behind = own != *furthest;
  Tensors model = replica.parameters();
  model.insert(model.end(), buffers.begin(), buffers.end());
  Tensors model_copies;
  Tensors state_copies;
  if (std::ranges::min(steps) != *furthest) {
    model_copies = BroadcastCopies(group, root, model, is_behind, at::kCPU);
    state_copies = BroadcastCopies(group, root, state, is_behind, replica.device());
  }
  // Nothing changes until all has come, so that the root's death spoils no state here.
  replica.Regroup(group, root);
  if (!is_behind) return std::nullopt;
  // The reducer compares buffers only if it broadcasts them.
  const auto shape = [](const at::Tensor& each) { return each.sizes(); };
  if (!std::ranges::equal(model, model_copies, {}, shape, shape)) {
    throw Error(PLAIT_ERROR_MISMATCH,
                "this rank's buffers differ from those of rank " + std::to_string(root));
  }
  for (size_t i = 0; i < model.size(); ++i) model[i].copy_(model_copies[i]);
  return state_copies;
}

}  // namespace plait::libtorch::detail
