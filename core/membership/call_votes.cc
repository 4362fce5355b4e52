#include "core/membership/call_votes.h"

#include <bit>

#include "core/net/wire.h"

namespace plait::core {

int CallVotes::rounds() const { return std::bit_width(static_cast<unsigned>(size_ - 1)); }

uint64_t CallVotes::Add(uint64_t signature, bool predicted) {
  const uint64_t number = ++calls_;
  if (predicted && !votes_.contains(number)) return 0;
  Vote& vote = votes_.try_emplace(number, Vote{signature}).first->second;
  vote.unanimous &= vote.signature == signature;
  Advance(number, vote);
  return number;
}

void CallVotes::OnFrame(std::string_view body) {
  Reader reader(body);
  const auto number = reader.Number<uint64_t>();
  const int round = reader.Index(rounds());
  const auto signature = reader.Number<uint64_t>();
  const bool unanimous = reader.Number<uint8_t>() != 0;
  // A call that this rank made with no vote was the predicted one, which the sender's is not.
  Vote& vote = votes_.try_emplace(number, Vote{signature, number > calls_}).first->second;
  vote.unanimous &= unanimous && vote.signature == signature;
  vote.rounds_heard |= uint32_t{1} << round;
  Advance(number, vote);
}

void CallVotes::Advance(uint64_t number, Vote& vote) {
  for (; vote.rounds_sent < rounds() && vote.rounds_sent <= std::countr_one(vote.rounds_heard);
       ++vote.rounds_sent) {
    send_((rank_ + (1 << vote.rounds_sent)) % size_,
          Encode(number, vote.rounds_sent, vote.signature, static_cast<uint8_t>(vote.unanimous)));
  }
  // A lost vote stays open for good. The mismatch check names the calls, and fails the group.
  while (!votes_.empty()) {
    const auto& [first, oldest] = *votes_.begin();
    if (first > calls_ || !oldest.unanimous || std::countr_one(oldest.rounds_heard) < rounds())
      break;
    votes_.erase(votes_.begin());
  }
  first_open_.store(votes_.empty() ? UINT64_MAX : votes_.begin()->first, std::memory_order_release);
}

}  // namespace plait::core
