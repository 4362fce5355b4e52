// A store's contents, and what each request does to them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/net/wire.h"
#include "core/store/store.h"

namespace plait::core {

class Table {
 public:
  // Never waits: a wait only says whether the key is there.
  StoreReply Apply(const StoreRequest& request) {
    const std::optional<std::string_view> current = Find(request.key);
    switch (request.verb) {
      case StoreRequest::Verb::kGet:
        return {current.has_value(), std::string(current.value_or(""))};
      case StoreRequest::Verb::kWait:
        return {current.has_value()};
      case StoreRequest::Verb::kCompareSet:
        if (current != request.expected) return {false};
        [[fallthrough]];
      case StoreRequest::Verb::kSet:
        Assign(request.key, request.value);
        return {};
      case StoreRequest::Verb::kRemove:
        Assign(request.key, std::nullopt);
        return {};
      case StoreRequest::Verb::kAdd: {
        const std::optional<int64_t> before = ParseInteger(current.value_or("0"));
        int64_t total = 0;
        if (!before || __builtin_add_overflow(*before, request.amount, &total)) {
          Fail(PLAIT_ERROR_INVALID, "cannot add ", request.amount, " to the key ",
               Quote(request.key), ", which holds ", Quote(current.value_or("0")),
               "; both must fit a 64-bit integer");
        }
        Assign(request.key, Cat(total));
        return {.total = total};
      }
    }
    Reader::Malformed();
  }

  std::optional<std::string_view> Find(std::string_view key) const {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    return found->second;
  }
  // A `value` of nullopt removes the key.
  void Assign(std::string_view key, std::optional<std::string_view> value) {
    if (value) {
      entries_[std::string(key)] = *value;
    } else {
      entries_.erase(std::string(key));
    }
  }
  bool empty() const { return entries_.empty(); }

 private:
  std::map<std::string, std::string, std::less<>> entries_;
};

}  // namespace plait::core
