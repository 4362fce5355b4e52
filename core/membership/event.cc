#include "core/membership/event.h"

#include <algorithm>
#include <functional>

#include "core/operation/traits.h"

namespace plait::core {

std::string EncodeEvent(const Event& event) {
  return Encode(event.kind, event.rank, event.index, event.sequence, event.status, event.reason,
                event.ranks);
}

Event DecodeEvent(Reader& reader, int size) {
  Event event{.kind = reader.Number<Event::Kind>(),
              .rank = reader.Index(size),
              .index = reader.Number<int>(),
              .sequence = reader.Number<int64_t>(),
              .status = KnownFailure(reader.Number<plait_status>()),
              .reason = std::string(reader.Bytes()),
              .ranks = reader.List([&] { return reader.Index(size); })};
  if (event.kind > Event::Kind::kOpenDeviceRequest || event.sequence == INT64_MAX ||
      std::ranges::adjacent_find(event.ranks, std::greater_equal()) != event.ranks.end()) {
    Reader::Malformed();
  }
  return event;
}

}  // namespace plait::core
