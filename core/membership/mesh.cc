#include "core/membership/mesh.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "core/os/process.h"
#include "core/settings/settings.h"
#include "core/text/text.h"

namespace plait::core {

void Mesh::Attach(uint64_t group, Channel& channel) {
  channels_[group] = &channel;
  std::erase_if(early_, [&](const EarlyMessage& early) {
    if (early.group != group) return false;
    try {
      channel.OnMessage(early.sender, early.message);
    } catch (const Error& error) {
      Debug(Cat("dropped a control message: ", error.what()));
    }
    return true;
  });
  for (const auto& [rank, loss] : losses_) channel.OnLoss(rank, loss.state, loss.why);
}

void Mesh::Detach(uint64_t group, std::string goodbye) {
  channels_.erase(group);
  ended_.push_back({group, std::move(goodbye)});
  if (ended_.size() > kRememberedGroups) ended_.pop_front();
}

void Mesh::Deliver(int sender, uint64_t group, std::string_view message) {
  if (const auto channel = channels_.find(group); channel != channels_.end()) {
    channel->second->OnMessage(sender, message);
  } else if (const auto ended = std::ranges::find(ended_, group, &EndedGroup::group);
             ended != ended_.end()) {
    if (ended->told.insert(sender).second) Send(sender, group, ended->goodbye);
  } else {
    early_.push_back({group, sender, std::string(message)});
    if (early_.size() > kMaxEarlyMessages) early_.pop_front();
  }
}

void Mesh::ReportLoss(int rank, PeerState state, const std::string& why) {
  assert(state != PeerState::kAlive);
  losses_[rank] = {state, why};
  for (const auto& [group, channel] : channels_) channel->OnLoss(rank, state, why);
}

Time Mesh::TickChannels(Time now) {
  Time wake = kNever;
  for (const auto& [group, channel] : channels_) wake = std::min(wake, channel->OnTick(now));
  return wake;
}

}  // namespace plait::core
