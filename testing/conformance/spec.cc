#include "testing/conformance/spec.h"

#include <algorithm>
#include <sstream>

namespace plait::conformance {
namespace {

bool Among(plait_kind kind, std::initializer_list<plait_kind> kinds) {
  return std::ranges::find(kinds, kind) != kinds.end();
}

}  // namespace

std::vector<plait_kind> SendAndCollectives() {
  std::vector<plait_kind> kinds{PLAIT_SEND};
  kinds.insert(kinds.end(), kCollectives.begin(), kCollectives.end());
  return kinds;
}

bool Reduces(plait_kind kind) { return std::ranges::count(kReducing, kind) != 0; }
bool RootSends(plait_kind kind) {
  return Among(kind, {PLAIT_BROADCAST, PLAIT_SCATTER, PLAIT_SCATTERV});
}
bool RootReceives(plait_kind kind) {
  return Among(kind, {PLAIT_REDUCE, PLAIT_GATHER, PLAIT_GATHERV});
}
bool HasInputBlocks(plait_kind kind) {
  return Among(kind, {PLAIT_SCATTER, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTER, PLAIT_REDUCE_SCATTERV,
                      PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
}
bool HasOutputBlocks(plait_kind kind) {
  return Among(kind, {PLAIT_ALLGATHER, PLAIT_ALLGATHERV, PLAIT_GATHER, PLAIT_GATHERV,
                      PLAIT_ALLTOALL, PLAIT_ALLTOALLV});
}
bool HasVariableCounts(plait_kind kind) {
  return Among(kind, {PLAIT_ALLGATHERV, PLAIT_GATHERV, PLAIT_SCATTERV, PLAIT_REDUCE_SCATTERV,
                      PLAIT_ALLTOALLV});
}
bool HasInPlaceForm(plait_kind kind) {
  return !Among(kind, {PLAIT_ALLTOALL, PLAIT_ALLTOALLV, PLAIT_SEND});
}
bool TakesRoot(plait_kind kind) {
  return RootSends(kind) || RootReceives(kind) || kind == PLAIT_SEND;
}

std::string ValueNames(int values, const char* separator) {
  std::string names;
  for (size_t bit = 0; bit < kValueNames.size(); ++bit) {
    if ((values >> bit & 1) != 0) names.append(names.empty() ? "" : separator) += kValueNames[bit];
  }
  return names;
}

std::string Describe(const Spec& spec) {
  std::ostringstream text;
  text << plait_name_format(PLAIT_KINDS, spec.kind) << " of " << spec.count << " "
       << plait_name_format(PLAIT_TYPES, spec.type);
  if (Reduces(spec.kind)) text << ", " << plait_name_format(PLAIT_REDUCTIONS, spec.reduction);
  if (spec.scale) text << ", scale " << *spec.scale;
  if (spec.kind == PLAIT_SEND) {
    text << ", to the rank " << spec.root + 1 << " ahead";
  } else if (TakesRoot(spec.kind)) {
    text << ", root " << spec.root;
  }
  if (spec.tag != 0) text << ", tag " << spec.tag;
  if (spec.any_source) text << ", received from any source";
  if (spec.room == Room::kLarger) text << ", into a larger buffer";
  if (spec.room == Room::kSmaller) text << ", into half the room";
  if (spec.in_place) text << ", in place";
  constexpr std::array kMemories{"", ", plait_alloc buffers",
                                 ", plait_alloc buffers on the odd ranks", ", a plait_alloc input",
                                 ", a plait_alloc output"};
  text << kMemories.at(static_cast<int>(spec.memory));
  if (spec.skew != 0) text << ", unaligned";
  if (spec.scattered) text << ", with offsets";
  if (spec.values != kExact)
    text << ", with " << ValueNames(spec.values & ~kExact, "/") << " values";
  if (spec.guard != Guard::kNone) {
    constexpr std::array kSides{"", "before", "after", "beside"};
    text << ", an inaccessible page " << kSides.at(static_cast<int>(spec.guard)) << " each buffer";
  }
  if (spec.read_only) text << ", a read-only input";
  if (spec.reuse_input) text << ", the input overwritten on completion";
  if (spec.posted) text << ", posted";
  return text.str();
}

}  // namespace plait::conformance
