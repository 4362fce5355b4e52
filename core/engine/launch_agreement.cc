#include "core/engine/launch_agreement.h"

#include <utility>

#include "core/operation/blocks.h"
#include "core/operation/fingerprint.h"
#include "core/settings/settings.h"
#include "core/text/hash.h"

namespace plait::core {

using Series = CallSeries::Kind;

void LaunchAgreement::AddCollective(DeviceOp& op) {
  uint64_t signature = 0;
  for (const DeviceOp* each = &op; each != nullptr; each = each->next_coalesced) {
    const plait_task& task = each->task;
    Call call = Unpack(*task.fingerprint);
    // What repeats in a loop is the distance from the call before, which counts those on the host.
    call.sequence -= std::exchange(last_sequence_, call.sequence);
    for (const uint64_t word : Pack(call).words) signature = Mix(signature, word);
    if (task.kind == PLAIT_ALLTOALLV) {
      AddBlocks(op, task);
    } else if (IsCounted(task.kind)) {
      const uint64_t* counts = SharedCounts(task);
      for (int rank = 0; rank < membership_.size(); ++rank)
        signature = Mix(signature, counts[rank]);
    }
  }
  Add(op, {Series::kCollectives}, signature);
}

void LaunchAgreement::AddBlocks(DeviceOp& op, const plait_task& alltoall) {
  for (int peer = 0; peer < membership_.size(); ++peer) {
    if (peer == membership_.rank()) continue;
    uint64_t up = alltoall.input_counts[peer];
    uint64_t down = alltoall.output_counts[peer];
    if (peer < membership_.rank()) std::swap(up, down);
    Add(op, {Series::kBlocks, peer}, Mix(Mix(0, up), down));
  }
}

void LaunchAgreement::AddMessage(DeviceOp& op) {
  const plait_task& task = op.task;
  const bool goes_up = (task.kind == PLAIT_SEND) == (task.peer > membership_.rank());
  Add(op, {goes_up ? Series::kMessagesUp : Series::kMessagesDown, task.peer},
      task.count * task.element_bytes);
}

void LaunchAgreement::Add(DeviceOp& op, CallSeries series, uint64_t signature) {
  const size_t history = series.kind == Series::kCollectives ? kCollectiveHistory : kPairHistory;
  const bool predicted = predictors_.try_emplace(series, history).first->second.Add(signature);
  if (auto is_won = membership_.AddCall(series, signature, predicted)) {
    op.awaits_check = true;
    op.votes.push_back(std::move(is_won));
  }
}

}  // namespace plait::core
