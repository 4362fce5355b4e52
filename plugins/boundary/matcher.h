// The kit's tag matching (plait/kit/matcher.h), with types, and with ownership of the unexpected
// messages.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>
#include <span>
#include <utility>

#include "plait/kit/matcher.h"
#include "plait/plugin.h"

namespace plait::plugin {

inline plait_key KeyOf(const plait_task& task) { return {task.peer, task.channel, task.tag}; }

// `Receive` derives from plait_posted. `Header` is what the plugin knows of a message beside its
// key and payload.
template <typename Receive, typename Header>
class Matcher {
 public:
  // A message that came before its receive. The payload follows it in memory.
  struct Message : plait_unexpected {
    Message(auto&& own_header, size_t bytes)
        : header(std::forward<decltype(own_header)>(own_header)), payload_bytes(bytes) {}
    int source() const { return entry.key.peer; }
    std::span<std::byte> payload() {
      return {reinterpret_cast<std::byte*>(this + 1), payload_bytes};
    }

    Header header;
    size_t payload_bytes;
  };
  struct Free {
    void operator()(Message* message) const {
      const size_t bytes = sizeof(Message) + message->payload_bytes;
      std::destroy_at(message);
      memory->deallocate(message, bytes);
    }
    std::pmr::memory_resource* memory;
  };

  explicit Matcher(std::pmr::memory_resource* memory = std::pmr::new_delete_resource())
      : memory_(memory) {}
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher() {
    DropMessages([](const Message& /*message*/) { return true; });
    plait_matcher_clear(&matcher_);
  }

  // The oldest message for a new receive, or null.
  Message* FindMessage(plait_key receive) {
    return static_cast<Message*>(plait_matcher_find_message(&matcher_, receive));
  }
  std::unique_ptr<Message, Free> RemoveMessage(Message& message) {
    plait_matcher_remove_message(&matcher_, &message);
    return {&message, Free{memory_}};
  }
  // Copies the payload.
  void AddMessage(plait_key key, auto&& header, std::span<const std::byte> payload) {
    void* const memory = memory_->allocate(sizeof(Message) + payload.size());
    auto* const message =
        new (memory) Message(std::forward<decltype(header)>(header), payload.size());
    std::copy_n(payload.data(), payload.size(), message->payload().data());
    plait_matcher_add_message(&matcher_, message, key);
  }
  // Also drops the later messages with the same key as a dropped one, which would otherwise go to
  // the wrong receives.
  template <typename Predicate>
  void DropMessages(Predicate is_lost) {
    for (plait_link* link = matcher_.messages.first; link != nullptr;) {
      auto& message = static_cast<Message&>(*PLAIT_OWNER(link, plait_unexpected, link));
      const bool lost = is_lost(message);
      while (auto* behind = lost ? plait_matcher_message_behind(&matcher_, &message) : nullptr) {
        RemoveMessage(static_cast<Message&>(*behind));
      }
      link = link->next;
      if (lost) RemoveMessage(message);
    }
  }

  // Removes the oldest receive for a new message. Null if there is none.
  Receive* TakeReceive(plait_key message) {
    return static_cast<Receive*>(plait_matcher_take_receive(&matcher_, message));
  }
  void AddReceive(Receive& receive, plait_key key) {
    plait_matcher_add_receive(&matcher_, &receive, key);
  }
  void RemoveReceive(Receive& receive) { plait_matcher_remove_receive(&matcher_, &receive); }
  // Removes the receives that name `source`, or all of them for kEverySource, and gives each to
  // `visit`.
  static constexpr int kEverySource = PLAIT_ANY_SOURCE - 1;
  template <typename Visit>
  void TakeReceives(int source, Visit visit) {
    for (plait_link* link = matcher_.receives.first; link != nullptr;) {
      auto& receive = static_cast<Receive&>(*PLAIT_OWNER(link, plait_posted, link));
      link = link->next;
      if (source != kEverySource && receive.entry.key.peer != source) continue;
      RemoveReceive(receive);
      visit(receive);
    }
  }

 private:
  std::pmr::memory_resource* memory_;
  plait_matcher matcher_{};
};

}  // namespace plait::plugin
