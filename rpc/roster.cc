#include "rpc/roster.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>

#include "rpc/signer.h"
#include "rpc/wire.h"

namespace plait::rpc::detail {
namespace {

// Every version must keep its size and its first field, so that a newcomer of another version can
// be told so.
struct Record {
  uint64_t wire_version = kWireVersion;
  uint64_t epoch;
  int32_t number;
  int32_t next_number;
  int32_t id;
  uint32_t is_founder;
  char name[kLongestName + 1] = {};
  uint64_t reserved[10] = {};
  Bits128 signature{};
};
static_assert(sizeof(Record) == 256 && std::has_unique_object_representations_v<Record>);

Bits128 SignatureOfRecord(const Record& record, const GroupKey& key, int32_t rank) {
  return SignForAll(key, rank,
                    {reinterpret_cast<const char*>(&record), offsetof(Record, signature)});
}

std::vector<Record> GatherRecords(const Group& group, const Standing& standing,
                                  std::chrono::milliseconds timeout) {
  const GroupKey key = group.Key();
  std::vector<Record> records(group.size());
  Record& own = records[group.rank()];
  own = {kWireVersion,         standing.epoch,     standing.member.number,
         standing.next_number, standing.member.id, standing.is_founder ? 1U : 0U};
  standing.member.name.copy(own.name, kLongestName);
  own.signature = SignatureOfRecord(own, key, group.rank());
  group.Run(
      Op(PLAIT_ALLGATHER).Buffers(&own, records.data(), sizeof(own), PLAIT_BYTE).Timeout(timeout));
  for (int32_t rank = 0; rank < group.size(); ++rank) {
    const Record& record = records[rank];
    if (record.wire_version != kWireVersion) {
      if (standing.member.number != Standing::kNoNumber) continue;
      throw Error(PLAIT_ERROR_MISMATCH, "a worker has another version of Plait's RPC");
    }
    if (!AreEqual(record.signature, SignatureOfRecord(record, key, rank))) {
      throw Error(PLAIT_ERROR_SYSTEM, "the name of a worker does not bear its signature");
    }
  }
  return records;
}

// The names and ids that are taken.
class Claims {
 public:
  // Takes the member's, or says why it cannot.
  std::optional<Error> Take(const Member& member) {
    if (const auto holder = ids_.find(member.name); holder != ids_.end()) {
      return Error(PLAIT_ERROR_MISMATCH, "the name \"" + member.name + "\" is in use by worker " +
                                             std::to_string(holder->second) + "; choose another");
    }
    if (const auto holder = names_.find(member.id); holder != names_.end()) {
      return Error(PLAIT_ERROR_MISMATCH, "the id or rank " + std::to_string(member.id) +
                                             " is in use by worker \"" + holder->second +
                                             "\"; choose another");
    }
    if (member.number >= kMaxWorkerNumbers) {
      return Error(PLAIT_ERROR_LIMIT, "workers have joined this job " +
                                          std::to_string(kMaxWorkerNumbers) +
                                          " times, which is the limit");
    }
    ids_.emplace(member.name, member.id);
    names_.emplace(member.id, member.name);
    return std::nullopt;
  }

 private:
  std::map<std::string, int32_t> ids_;
  std::map<int32_t, std::string> names_;
};

}  // namespace

Standing Standing::OfNewcomer(const std::string& name, int32_t id) {
  if (name.empty() || name.size() > kLongestName || name.find('\0') != std::string::npos) {
    throw Error(PLAIT_ERROR_INVALID, "a worker needs a name of 1 to 127 bytes");
  }
  if (id < 0) {
    throw Error(PLAIT_ERROR_INVALID,
                "a worker's id or rank is " + std::to_string(id) + "; use 0 or above");
  }
  return {{kNoNumber, id, name}};
}

std::optional<Roster> ExchangeRoster(const Group& group, const Standing& own,
                                     std::chrono::milliseconds timeout) {
  const std::vector<Record> records = GatherRecords(group, own, timeout);
  Roster roster{{}, 0, 0};
  std::map<int32_t, Member> by_rank;
  Claims claims;
  bool has_founder = false;
  for (int32_t rank = 0; rank < group.size(); ++rank) {
    const Record& record = records[rank];
    if (record.wire_version != kWireVersion) continue;
    const Member& member = by_rank[rank] = {
        record.number, record.id, {record.name, strnlen(record.name, kLongestName)}};
    roster.epoch = std::max(roster.epoch, record.epoch + 1);
    roster.next_number = std::max(roster.next_number, record.next_number);
    has_founder |= record.is_founder != 0;
    if (member.number != Standing::kNoNumber) claims.Take(member);
  }
  if (roster.next_number == 0 && !has_founder) return std::nullopt;
  for (auto& [rank, member] : by_rank) {
    if (member.number == Standing::kNoNumber) {
      member.number = roster.next_number;
      if (const std::optional<Error> refusal = claims.Take(member)) {
        if (rank == group.rank()) throw Error(refusal->status(), refusal->what());
        continue;
      }
      ++roster.next_number;
    }
    roster.members.push_back(member);
  }
  return roster;
}

}  // namespace plait::rpc::detail
