// A store's contents, and what each request does to them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "core/store/store.h"

namespace plait::core {

class Table {
 public:
  // Never waits: a wait only says whether the key is there.
  StoreReply Apply(const StoreRequest& request);

  std::optional<std::string_view> Find(std::string_view key) const;
  // A `value` of nullopt removes the key.
  void Assign(std::string_view key, std::optional<std::string_view> value);
  bool empty() const { return entries_.empty(); }

 private:
  std::map<std::string, std::string, std::less<>> entries_;
};

}  // namespace plait::core
