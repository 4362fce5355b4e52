#include "core/operation/fingerprint.h"

#include <vector>

#include "core/text/text.h"

namespace plait::core {

std::string Describe(const Call& call) {
  // A peer's bytes are not trusted to index the tables.
  if (!Has(kKinds, call.kind) || !Has(kTypes, call.type) || !Has(kReductions, call.reduction)) {
    return Cat("an unknown operation #", call.sequence);
  }
  if (const char* own = NameOfOwnCall(call.form)) return Cat(own, " #", call.sequence);
  const KindTraits& kind = kKinds[call.kind];
  std::string name = kind.point_to_point() ? kind.name : Cat(kind.name, " #", call.sequence);
  const std::string memory =
      Cat(call.form == Form::kOnHost   ? ""
          : call.form == Form::kStaged ? " on staged device memory"
                                       : " on device memory",
          call.coalesced ? ", coalesced" : "", call.continued ? ", with more in its launch" : "",
          call.captured ? ", in a graph capture" : "");
  if (call.kind == PLAIT_BARRIER) return name + memory;

  const char* type = kTypes[call.type].name;
  std::vector<std::string> details{kind.counted() ? type : Cat(call.count, " ", type)};
  if (kind.reduces) details.emplace_back(kReductions[call.reduction].name);
  if (call.scale != 1) details.push_back(Cat("scale ", call.scale));
  if (kind.rooted()) details.push_back(Cat("root ", call.peer));
  if (call.kind == PLAIT_SEND) details.push_back(Cat("to rank ", call.peer));
  if (call.kind == PLAIT_RECV) {
    details.push_back(call.peer < 0 ? "from any rank" : Cat("from rank ", call.peer));
  }
  return Cat(name, " (", Join(details), ")", memory);
}

std::string DescribeMismatch(int rank, const Call& call, int other_rank, const Call& other) {
  if (other_rank < rank) return DescribeMismatch(other_rank, other, rank, call);
  return Cat("ranks disagree: rank ", rank, " called ", Describe(call), " but rank ", other_rank,
             " called ", Describe(other), ". ",
             call.sequence != other.sequence
                 ? "One of them made an extra call, or had a call refused, which uses up its number"
                 : "Every rank must make the same calls in the same order");
}

}  // namespace plait::core
