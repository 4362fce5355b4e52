#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "core/text/text.h"
#include "tools/plait/trace/trace.h"

namespace plait::trace {
namespace {

using Group = std::map<int, const Dump*>;  // By rank.
using Ranks = std::vector<int>;            // In ascending order.
using core::NameRanks;

const Operation* FindCollective(const Dump& dump, int64_t sequence) {
  const auto found = std::ranges::find(dump.operations, sequence, &Operation::sequence);
  return found != dump.operations.end() ? &*found : nullptr;
}

// The first collective that some rank called and did not finish well.
std::optional<int64_t> FirstUnfinished(const Group& group) {
  std::optional<int64_t> first;
  for (const auto& [rank, dump] : group) {
    for (const Operation& operation : dump->operations) {
      if (!operation.sequence || operation.status == "ok") continue;
      first = std::min(first.value_or(INT64_MAX), *operation.sequence);
    }
  }
  return first;
}

void DescribeDivergence(const Group& group, int64_t sequence, const Ranks& missing,
                        std::ostream& out) {
  std::map<std::string, Ranks> by_state;
  std::set<std::string> calls;
  Ranks behind;
  Ranks refused;
  const auto earlier = [&](const Operation& each) {
    return each.sequence.value_or(sequence) < sequence;
  };
  for (const auto& [rank, dump] : group) {
    std::string state;
    if (const Operation* operation = FindCollective(*dump, sequence)) {
      calls.insert(operation->call);
      state = "called " + operation->call +
              (operation->status == "ok"        ? " and finished it"
               : operation->status == "pending" ? ""
                                                : ", which failed (" + operation->status + ")");
    } else if (dump->last_called < sequence) {
      behind.push_back(rank);
      state = dump->last_called == 0
                  ? "had called no collective"
                  : "had got only as far as #" + std::to_string(dump->last_called);
    } else if (dump->complete || std::ranges::any_of(dump->operations, earlier)) {
      refused.push_back(rank);
      state = "used up that number with a call that was refused";
    } else {
      state = "reached it, but the record is lost";
    }
    by_state[state].push_back(rank);
  }
  out << "  The ranks parted at collective #" << sequence << ":\n";
  for (const auto& [state, ranks] : by_state)
    out << "    " << NameRanks(ranks) << " " << state << "\n";
  out << "  Likely cause: ";
  if (calls.size() > 1) {
    out << "they made different calls. Every rank must make the same, in the same order.\n";
  } else if (!refused.empty()) {
    out << NameRanks(refused) << " passed bad arguments, and went on.\n";
  } else if (!behind.empty()) {
    out << NameRanks(behind)
        << " did not make the call, being stuck elsewhere, slow, or finished.\n";
  } else if (!missing.empty()) {
    out << NameRanks(missing) << ", with no dump, died or stopped.\n";
  } else {
    out << "every rank made the same call, so look at the errors, the backend or the deadline.\n";
  }
}

void DescribeP2p(const Group& group, std::ostream& out) {
  constexpr int kMostShown = 5;
  for (const auto& [rank, dump] : group) {
    int count = 0;
    for (const Operation& operation : dump->operations) {
      if (operation.sequence || operation.status == "ok" || ++count > kMostShown) continue;
      out << "  Rank " << rank
          << (operation.status == "pending" ? " was waiting in " : " failed in ") << operation.call
          << ", tag " << operation.tag << ".\n";
    }
    if (count > kMostShown) out << "  Rank " << rank << " had " << count - kMostShown << " more.\n";
  }
}

void DescribeGroup(const Group& group, std::ostream& out) {
  const Dump& any = *group.begin()->second;
  out << "Group \"" << any.group << "\" (" << any.group_id << "), " << any.size << " ranks on "
      << any.backend << "\n";
  Ranks missing;
  Ranks truncated;
  std::map<std::string, Ranks> by_failure;
  for (int rank = 0; rank < any.size; ++rank) {
    if (!group.contains(rank)) missing.push_back(rank);
  }
  for (const auto& [rank, dump] : group) {
    if (dump->truncated) truncated.push_back(rank);
    if (!dump->failure.empty()) by_failure[dump->failure].push_back(rank);
  }
  if (!missing.empty()) out << "  No dump from " << NameRanks(missing) << ".\n";
  if (!truncated.empty()) out << "  Cut short, but readable: " << NameRanks(truncated) << ".\n";
  if (const std::optional<int64_t> sequence = FirstUnfinished(group)) {
    DescribeDivergence(group, *sequence, missing, out);
  } else {
    out << "  Every recorded collective finished.\n";
  }
  DescribeP2p(group, out);
  for (const auto& [failure, ranks] : by_failure) {
    out << "  Error on " << NameRanks(ranks) << ": " << failure << "\n";
  }
}

}  // namespace

std::string Diagnose(const std::vector<Dump>& dumps) {
  std::map<std::string, Group> by_id;
  for (const Dump& dump : dumps) by_id[dump.group_id][dump.rank] = &dump;
  // The oldest trouble first: the later may follow from it.
  std::multimap<int64_t, const Group*> by_time;
  for (const auto& [id, group] : by_id) by_time.emplace(group.begin()->second->dumped_ns, &group);
  std::ostringstream out;
  for (const auto& [time, group] : by_time) {
    if (out.tellp() > 0) out << "\n";
    DescribeGroup(*group, out);
  }
  return out.str();
}

}  // namespace plait::trace
