// Member numbers. A member keeps its number while others are lost and admitted, and its rank is its
// place in the order of the numbers. So once every lost member is replaced, all have their old
// ranks again.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/net/wire.h"
#include "plait/plait.h"

namespace plait::core {

struct MemberNumber {
  static MemberNumber Decode(Reader& reader) {
    return {reader.Number<int>(), reader.Number<bool>()};
  }
  bool operator==(const MemberNumber&) const = default;

  int value;
  // Its member asked for no number, and gives this one up to a replacement that does.
  bool lent = false;
};

inline void Put(std::string& out, MemberNumber number) { out += Encode(number.value, number.lent); }

struct NumberRequest {
  int wanted = PLAIT_ANY_RANK;
  int size = 1;
  bool is_group = false;  // Its members come after all others, in their own order.
};

struct Numbering {
  std::vector<MemberNumber> members;
  // Each party's first number. Nothing if it wants one that a member or an earlier party owns.
  std::vector<std::optional<MemberNumber>> parties;
};

inline Numbering AssignNumbers(std::span<const MemberNumber> members,
                               std::span<const NumberRequest> parties) {
  Numbering numbering{{members.begin(), members.end()}, {parties.size(), std::nullopt}};
  std::set<int> taken;
  for (const MemberNumber& member : members) {
    if (!member.lent) taken.insert(member.value);
  }
  for (size_t i = 0; i < parties.size(); ++i) {
    const int wanted = parties[i].wanted;
    if (wanted != PLAIT_ANY_RANK && taken.insert(wanted).second) numbering.parties[i] = {wanted};
  }
  std::vector<MemberNumber*> without;
  for (MemberNumber& member : numbering.members) {
    if (member.lent && !taken.insert(member.value).second) without.push_back(&member);
  }
  for (size_t i = 0; i < parties.size(); ++i) {
    if (parties[i].wanted != PLAIT_ANY_RANK || parties[i].is_group) continue;
    without.push_back(&numbering.parties[i].emplace());
  }
  int next = 0;
  for (MemberNumber* number : without) {
    while (!taken.insert(next).second) ++next;
    *number = {next, true};
  }
  next = *taken.rbegin() + 1;
  for (size_t i = 0; i < parties.size(); ++i) {
    if (!parties[i].is_group) continue;
    numbering.parties[i] = {next, true};
    next += parties[i].size;
  }
  return numbering;
}

}  // namespace plait::core
