// Messages of any length from one member of a group to another, which arrive in order. They carry
// the bootstrap's allgather, and afterwards the mesh plugin's sends. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "core/settings/settings.h"

namespace plait::core {

// Each of a group's messages on the mesh begins with one of these.
enum class GroupFrame : uint8_t { kEvent, kFragment, kLastFragment, kVote, kNotice };

class Mailbox {
 public:
  using SendFrame = std::function<void(int rank, GroupFrame type, std::string_view body)>;
  explicit Mailbox(SendFrame send) : send_(std::move(send)) {}

  void Send(int rank, std::string_view message) const {
    for (; message.size() > kMeshFragmentBytes; message.remove_prefix(kMeshFragmentBytes)) {
      send_(rank, GroupFrame::kFragment, message.substr(0, kMeshFragmentBytes));
    }
    send_(rank, GroupFrame::kLastFragment, message);
  }
  std::optional<std::string> Take(int rank) {
    std::deque<std::string>& arrived = arrived_[rank];
    if (arrived.empty()) return std::nullopt;
    std::string message = std::move(arrived.front());
    arrived.pop_front();
    return message;
  }
  // `listener` is called as each message becomes whole.
  void Listen(std::function<void()> listener) { listener_ = std::move(listener); }

  void OnFrame(int rank, GroupFrame type, std::string_view body) {
    partial_[rank] += body;
    if (type != GroupFrame::kLastFragment) return;
    arrived_[rank].push_back(std::move(partial_.extract(rank).mapped()));
    if (listener_) listener_();
  }

 private:
  SendFrame send_;
  std::function<void()> listener_;
  std::map<int, std::string> partial_;
  std::map<int, std::deque<std::string>> arrived_;
};

}  // namespace plait::core
