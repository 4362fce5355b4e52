#include "core/algorithms/mismatch_check.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/algorithms/two_level.h"
#include "core/operation/fingerprint.h"
#include "core/text/text.h"

namespace plait::core {
namespace {

using Header = MismatchCheck::Header;
using RankedCall = MismatchCheck::RankedCall;

// The same on every rank, so that shm's own check passes, and this one names the mismatch.
constexpr plait_fingerprint kBlank{};
constexpr plait_task kBytes{.element_bytes = 1, .fingerprint = &kBlank};
constexpr plait_task kGreatestWords{.type = PLAIT_UINT64,
                                    .reduction = PLAIT_MAX,
                                    .element_bytes = sizeof(uint64_t),
                                    .fingerprint = &kBlank};

int Compare(const RankedCall& a, const RankedCall& b) {
  return std::memcmp(&a.fingerprint, &b.fingerprint, sizeof(plait_fingerprint));
}

void Keep(RankedCall& kept, const RankedCall& other, int direction) {
  const int order = Compare(other, kept);
  if (order == 0 ? other.rank < kept.rank : (order > 0) == (direction > 0)) kept = other;
}

Header ReadHeader(ConstBytes message) {
  Header header{};
  std::memcpy(&header, message.data(), sizeof(header));
  return header;
}

void ThrowIfCallsDiffer(const Header& seen) {
  if (Compare(seen.least, seen.greatest) == 0) return;
  throw Error(
      PLAIT_ERROR_MISMATCH,
      DescribeMismatch(static_cast<int>(seen.least.rank), Unpack(seen.least.fingerprint),
                       static_cast<int>(seen.greatest.rank), Unpack(seen.greatest.fingerprint)));
}

Routine ExchangeUnchecked(Team& team, Butterfly round, Butterfly::Messages messages) {
  round.Add(team, messages);
  co_await team.Post();
}

Routine SwapHeaders(Team& team) {
  for (Butterfly round = Butterfly::BeforeFirst(team); round.Next();) {
    co_await Exchange(team, round, {});
  }
}

Routine ShareUnchecked(Team& team, Routine across_hosts, Bytes data) {
  co_await across_hosts;
  co_await LocalBroadcast(team, kBytes, data);
}

}  // namespace

MismatchCheck::MismatchCheck(Team& whole, const plait_fingerprint& own)
    : team_(whole, *this), seen_{{own, whole.rank()}, {own, whole.rank()}} {
  const uint64_t bytes =
      sizeof(Header) + (whole.tuning().tagged ? kTaggedCheckPayload : kUntaggedCheckPayload);
  incoming_ = team_.executor().HostScratch(bytes);
  for (Bytes& outgoing : outgoing_) outgoing = team_.executor().HostScratch(bytes);
}

bool MismatchCheck::agrees() const { return Compare(seen_.least, seen_.greatest) == 0; }

void MismatchCheck::Merge(const Header& heard) {
  Keep(seen_.least, heard.least, -1);
  Keep(seen_.greatest, heard.greatest, 1);
}

Routine MismatchCheck::Begin() {
  const Topology* const hosts = team_.topology();
  return hosts != nullptr && hosts->local_size() > 1 ? CompareWithinHost() : Routine();
}

// One reduction decides: of each word and of its complement, which gives the word's greatest and
// least value. Only a disagreement pays for gathering the fingerprints.
Routine MismatchCheck::CompareWithinHost() {
  const Topology& hosts = *team_.topology();
  constexpr size_t kWords = std::size(kBlank.words);
  const std::span<uint64_t> words = team_.HostArray<uint64_t>(2 * kWords);
  for (size_t i = 0; i < kWords; ++i) {
    words[i] = seen_.least.fingerprint.words[i];
    words[kWords + i] = ~words[i];
  }
  co_await team_.PostLocal(
      LocalStep(kGreatestWords, PLAIT_ALLREDUCE, words.data(), words.data(), words.size()));
  if (std::ranges::equal(words.first(kWords), words.last(kWords), {}, std::bit_not())) {
    seen_.least.rank = seen_.greatest.rank = hosts.members(hosts.own()).front();
    pending_ = hosts.count() > 1;
    co_return;
  }

  const bool leads = hosts.local_rank() == 0;
  const std::span<RankedCall> calls = team_.HostArray<RankedCall>(leads ? hosts.local_size() : 0);
  const std::span<RankedCall> own = team_.HostArray<RankedCall>(1);
  own[0] = seen_.least;
  co_await team_.PostLocal(LocalStep(kBytes, PLAIT_GATHER, own.data(),
                                     leads ? calls.data() : nullptr, sizeof(RankedCall)));
  for (const RankedCall& call : calls) Merge({call, call});
  co_await FinishCheck(team_);
}

Bytes MismatchCheck::AddHeaders(Team& team, const Butterfly& round, Butterfly::Messages& messages) {
  const auto take_if_short = [this](auto& data) {
    return sizeof(Header) + data.size() <= incoming_.size() ? std::exchange(data, {})
                                                            : data.first(0);
  };
  team.RecvAtMost(round.neighbor(round.swap_source()), incoming_);
  for (const Butterfly::Side side : Butterfly::kSides) {
    if (!round.IsSwapTarget(side)) continue;
    const Bytes message = outgoing_[side];
    const ConstBytes data = take_if_short(messages.to[side]);
    std::memcpy(message.data(), &seen_, sizeof(Header));
    team.Copy(data, message.subspan(sizeof(Header)));
    team.Send(round.neighbor(side),
              team.tuning().tagged ? message.first(sizeof(Header) + data.size()) : message);
  }
  return take_if_short(messages.from[round.swap_source()]);
}

// A header speaks for the whole other half of the row. So if the calls still agree after it, both
// neighbors have posted the messages that match this rank's.
Routine MismatchCheck::Carry(Team& team, Butterfly round, Butterfly::Messages messages) {
  const Bytes behind_header = AddHeaders(team, round, messages);
  Executor::Round data;
  if (team.tuning().tagged && !messages.empty()) {
    data = team.executor().Speculate();
    round.Add(team, messages);
  }
  co_await team.Post();
  Merge(ReadHeader(incoming_));

  while (!agrees() && round.Next()) {
    AddHeaders(team, round, messages = {});
    co_await team.Post();
    Merge(ReadHeader(incoming_));
  }
  ThrowIfCallsDiffer(seen_);

  team.Copy(incoming_.subspan(sizeof(Header), behind_header.size()), behind_header);
  // Without tags, a message that nothing matches would hold up the later headers.
  if (!team.tuning().tagged) {
    round.Add(team, messages);
    data = team.Post();
  }
  co_await data;
  pending_ = !round.last();
}

// Only the first rail is sure to finish, since a host that made another call may use no other. So
// the other ranks listen for the outcome meanwhile.
Routine MismatchCheck::Conclude(Routine across_hosts, Bytes message) {
  const Topology& hosts = *team_.topology();
  const bool leads = hosts.local_rank() == 0;
  Executor::Round outcome;
  if (!leads) {
    outcome =
        team_.PostLocal(LocalStep(kBytes, PLAIT_BROADCAST, nullptr, message.data(), message.size()),
                        [message] { ThrowIfCallsDiffer(ReadHeader(message)); });
  }
  try {
    co_await across_hosts;
  } catch (const Error& error) {
    // It is thrown again once the whole host knows.
    if (error.status() != PLAIT_ERROR_MISMATCH || agrees()) throw;
  }
  if (leads) {
    std::memcpy(message.data(), &seen_, sizeof(Header));
    outcome = LocalBroadcast(team_, kBytes, message);
  }
  co_await outcome;
  ThrowIfCallsDiffer(seen_);
  pending_ = false;
}

Routine Exchange(Team& team, const Butterfly& round, const Butterfly::Messages& messages) {
  return CheckIsPending(team) ? team.check()->Carry(team, round, messages)
                              : ExchangeUnchecked(team, round, messages);
}

Routine FinishCheck(Team& team) {
  if (!CheckIsPending(team)) return {};
  if (team.topology() == nullptr) return SwapHeaders(team);
  const auto on_rail = [](Team& rail, const plait_task& /*task*/) { return SwapHeaders(rail); };
  return ShareWithHost(team, OnFirstRail(team, on_rail, kBytes), HostResult(team, 0));
}

Routine ShareWithHost(Team& team, Routine across_hosts, HostResult result) {
  return CheckIsPending(team) ? team.check()->Conclude(std::move(across_hosts), result.message)
                              : ShareUnchecked(team, std::move(across_hosts), result.data);
}

Routine CompareFingerprints(Team& team, const plait_fingerprint& own) {
  MismatchCheck check(team, own);
  co_await check.Begin();
  co_await FinishCheck(check.team());
}

}  // namespace plait::core
