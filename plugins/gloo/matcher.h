// Pairs receives with messages, first in first out. No step scans those of other tags or sources.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "plait/plugin.h"
#include "plugins/gloo/records.h"

namespace plait::gloo_plugin {

class Matcher {
 public:
  // A message that came before its receive.
  struct Early {
    int source;
    Record record;
    std::vector<std::byte> payload;
  };

  // Comes first for every receive, and notes its order in the task's scratch.
  std::optional<Early> TakeEarly(const plait_task& receive);
  void AddReceive(const plait_task& receive);
  // Null if none is posted for the message.
  const plait_task* TakeReceive(int source, const Record& message);
  bool RemoveReceive(const plait_task& receive);
  // Those that name exactly this source, which may be PLAIT_ANY_SOURCE.
  std::vector<const plait_task*> TakeReceivesFrom(int source);

  void AddEarly(Early early);
  void DropEarly(int source, bool only_offers);

 private:
  // The source, the channel, the tag, and the order of arrival.
  using Key = std::tuple<int, uint32_t, uint32_t, uint64_t>;
  using EarlyMap = std::map<Key, Early>;

  EarlyMap::node_type ExtractEarly(EarlyMap::iterator early);

  std::map<Key, const plait_task*> receives_;
  EarlyMap early_;
  std::map<Key, int> early_sources_;  // The same messages, under PLAIT_ANY_SOURCE.
  uint64_t next_order_ = 0;
};

}  // namespace plait::gloo_plugin
