#include "testing/conformance/drawn/caller.h"

#include <cmath>
#include <cstring>
#include <deque>

#include "testing/conformance/process/thread_state.h"

namespace plait::conformance {
namespace {

// Equal results hash alike. All NaNs count as one value, since ranks may get different ones.
template <typename Word>
uint64_t HashOfFloats(std::string bytes, plait_type type) {
  const auto infinity = static_cast<Word>(EncodeFloat(type, INFINITY));
  for (size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof(Word));
    if (static_cast<Word>(word << 1) > static_cast<Word>(infinity << 1)) word = infinity + 1;
    std::memcpy(&bytes[at], &word, sizeof(Word));
  }
  return std::hash<std::string>()(bytes);
}

// Several results of an allreduce may be right, but the ranks must all get one of them. Each
// compares with the rank before it, through the store.
::testing::AssertionResult RanksAgree(Rank& rank, const Group& group, const Exercise& exercise,
                                      uint64_t call) {
  const Spec& spec = exercise.spec();
  if (spec.kind != PLAIT_ALLREDUCE || !IsFloat(spec.type) || spec.count == 0) {
    return ::testing::AssertionSuccess();
  }
  const auto hash = BytesOf(spec.type) == 2   ? HashOfFloats<uint16_t>
                    : BytesOf(spec.type) == 4 ? HashOfFloats<uint32_t>
                                              : HashOfFloats<uint64_t>;
  const std::string own = std::to_string(hash(exercise.OutputBytes(), spec.type));
  const std::string word = "bits of call " + std::to_string(call) + " for ";
  const int self = group.rank();
  if (self + 1 < group.size()) rank.SetKey(word + std::to_string(self + 1), own);
  if (self == 0 || rank.TakeKey(word + std::to_string(self)) == own) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "after " << Describe(spec) << ", the result has other "
                                       << "bits than on " << Named(self - 1);
}

}  // namespace

::testing::AssertionResult CallsWork(Rank& rank, const Group& group, std::span<const Spec> specs,
                                     uint64_t number) {
  std::deque<Exercise> exercises;
  for (const Spec& spec : specs) exercises.emplace_back(group, spec);
  const ThreadState before;
  for (size_t i = 0; specs.size() > 1 && i < specs.size(); ++i) {
    rank.NoteCall(specs[i], group.size());
    exercises[i].Post(group);
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    rank.NoteCall(specs[i], group.size());
    const auto result = exercises[i].Finish(group);
    if (!(before == ThreadState())) {
      rank.NoteBrokenRequirement("PRC-5");
      return before.Unchanged(Describe(specs[i]));
    }
    if (exercises[i].input_was_written()) rank.NoteBrokenRequirement("EDG-6");
    if (!result) return result;
    if (auto same = RanksAgree(rank, group, exercises[i], Scramble(number, i)); !same) {
      rank.NoteBrokenRequirement("NUM-7");
      return same;
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult DrawsWork(Rank& rank, const Group& group,
                                     const std::vector<Draw>& draws) {
  for (uint64_t number = 0; number < draws.size(); ++number) {
    if (draws[number].group != rank.group()) continue;
    std::vector specs{draws[number].spec};
    if (specs[0].kind == PLAIT_SEND && specs[0].posted) ++specs.emplace_back(specs[0]).salt;
    if (auto result = CallsWork(rank, group, specs, number); !result) return result;
  }
  rank.ForgetCall();
  return ::testing::AssertionSuccess();
}

}  // namespace plait::conformance
