#include "plugins/gloo/matcher.h"

#include <utility>

namespace plait::gloo_plugin {
namespace {

template <typename Map>
typename Map::iterator Oldest(Map& map, int source, uint32_t channel, uint32_t tag) {
  const auto found = map.lower_bound({source, channel, tag, 0});
  if (found == map.end()) return found;
  const bool matches = found->first == std::tuple(source, channel, tag, std::get<3>(found->first));
  return matches ? found : map.end();
}

uint64_t& OrderOf(const plait_task& receive) { return *static_cast<uint64_t*>(receive.scratch); }

}  // namespace

void Matcher::AddReceive(const plait_task& receive) {
  receives_.emplace(Key{receive.peer, receive.channel, receive.tag, OrderOf(receive)}, &receive);
}

const plait_task* Matcher::TakeReceive(int source, const Record& message) {
  auto found = Oldest(receives_, source, message.channel, message.tag);
  const auto any = Oldest(receives_, PLAIT_ANY_SOURCE, message.channel, message.tag);
  if (found == receives_.end() ||
      (any != receives_.end() && OrderOf(*any->second) < OrderOf(*found->second))) {
    found = any;
  }
  return found == receives_.end() ? nullptr : receives_.extract(found).mapped();
}

bool Matcher::RemoveReceive(const plait_task& receive) {
  return receives_.erase({receive.peer, receive.channel, receive.tag, OrderOf(receive)}) != 0;
}

std::vector<const plait_task*> Matcher::TakeReceivesFrom(int source) {
  const auto first = receives_.lower_bound({source, 0, 0, 0});
  const auto end = receives_.lower_bound({source + 1, 0, 0, 0});
  std::vector<const plait_task*> taken;
  for (auto each = first; each != end; ++each) taken.push_back(each->second);
  receives_.erase(first, end);
  return taken;
}

void Matcher::AddEarly(Early early) {
  const Key key{early.source, early.record.channel, early.record.tag, next_order_++};
  const auto [source, channel, tag, order] = key;
  const auto added = early_.emplace(key, std::move(early)).first;
  try {
    early_sources_.emplace(Key{PLAIT_ANY_SOURCE, channel, tag, order}, source);
  } catch (...) {
    early_.erase(added);
    throw;
  }
}

Matcher::EarlyMap::node_type Matcher::ExtractEarly(EarlyMap::iterator early) {
  const auto [source, channel, tag, order] = early->first;
  early_sources_.erase({PLAIT_ANY_SOURCE, channel, tag, order});
  return early_.extract(early);
}

std::optional<Matcher::Early> Matcher::TakeEarly(const plait_task& receive) {
  OrderOf(receive) = next_order_++;
  int source = receive.peer;
  if (source == PLAIT_ANY_SOURCE) {
    const auto first = Oldest(early_sources_, source, receive.channel, receive.tag);
    if (first == early_sources_.end()) return std::nullopt;
    source = first->second;
  }
  const auto found = Oldest(early_, source, receive.channel, receive.tag);
  if (found == early_.end()) return std::nullopt;
  return std::move(ExtractEarly(found).mapped());
}

void Matcher::DropEarly(int source, bool only_offers) {
  for (auto each = early_.lower_bound({source, 0, 0, 0});
       each != early_.end() && each->second.source == source;) {
    const auto early = each++;
    if (!only_offers || early->second.record.kind == Record::Kind::kOffer) ExtractEarly(early);
  }
}

}  // namespace plait::gloo_plugin
