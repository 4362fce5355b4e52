#include "testing/mutants/mutant.h"

#include <cstdio>
#include <set>

#include <gtest/gtest.h>

namespace plait::mutants {
namespace {

const std::vector<Mutant>& Sample() {
  static const std::vector<Mutant> sample = DrawMutants(1, 1000);
  return sample;
}

TEST(Mutants, ASeedAndANameEachGiveTheSameMutants) {
  const std::vector<Mutant> again = DrawMutants(1, 50);
  const std::vector<Mutant> others = DrawMutants(2, 50);
  for (size_t index = 0; index < again.size(); ++index) {
    const std::string words = Sample()[index].Description();
    EXPECT_EQ(again[index].Description(), words);
    EXPECT_EQ(FindMutant(again[index].Name()).value().Description(), words);
    EXPECT_NE(others[index].id, again[index].id);
  }
  EXPECT_FALSE(FindMutant(again[0].Name() + "?"));
}

TEST(Mutants, EveryEffectIsDrawnAndEveryTriggerFiresOnItsWitness) {
  std::set<const Effect*> effects;
  std::set<size_t> lengths;
  for (const Mutant& mutant : Sample()) {
    effects.insert(mutant.effect);
    lengths.insert(mutant.trigger.size());
    EXPECT_TRUE(mutant.Fires(SimplestWitness(mutant))) << mutant.Description();
  }
  EXPECT_EQ(effects.size(), Effects().size());
  EXPECT_EQ(lengths, (std::set<size_t>{1, 2, 3, 4}));
}

TEST(Mutants, TablesAgreeWithTheCore) {
  for (int type = 0; type < std::ssize(kTypes); ++type) {
    EXPECT_STREQ(kTypes[type].name, plait_name_format(PLAIT_TYPES, type));
    EXPECT_EQ(kTypes[type].bytes, plait_type_size(type));
  }
  for (int kind = PLAIT_BARRIER; kind < std::ssize(kKinds); ++kind) {
    EXPECT_STREQ(kKinds[kind].name, plait_name_format(PLAIT_KINDS, kind));
  }
  for (int reduction = 0; reduction < std::ssize(kReductions); ++reduction) {
    EXPECT_STREQ(kReductions[reduction], plait_name_format(PLAIT_REDUCTIONS, reduction));
  }
  EXPECT_EQ(plait_name_format(PLAIT_TYPES, kTypes.size()), nullptr);
  EXPECT_EQ(plait_name_format(PLAIT_KINDS, kKinds.size()), nullptr);
  EXPECT_EQ(plait_name_format(PLAIT_REDUCTIONS, kReductions.size()), nullptr);
}

// Reads the number N out of each condition of that form. The condition must then hold for the
// values N - 1, N and N + 1 as `expected` says, with a 1 for true.
void ExpectBoundary(const std::string& form, void (*set)(Call&, uint64_t), const char* expected) {
  int found = 0;
  for (const Mutant& mutant : Sample()) {
    for (const Condition& condition : mutant.trigger) {
      uint64_t number = 0;
      int length = 0;
      std::sscanf(condition.words.c_str(), (form + "%n").c_str(), &number, &length);
      if (length != std::ssize(condition.words)) continue;
      ++found;
      std::string holds;
      for (const uint64_t value : {number - 1, number, number + 1}) {
        Call call = mutant.witness;
        set(call, value);
        holds += condition.holds(call) ? '1' : '0';
      }
      EXPECT_EQ(holds, expected) << condition.words;
    }
  }
  EXPECT_GT(found, 0) << form;
}

template <auto Field>
void Set(Call& call, uint64_t value) {
  call.*Field = value;
}

void SetBytes(Call& call, uint64_t bytes) {
  call.type = PLAIT_BYTE;
  call.count = bytes;
}

TEST(Mutants, NumbersInDescriptionsAreTheTriggersBoundaries) {
  ExpectBoundary("the size is at least %lu bytes", SetBytes, "011");
  ExpectBoundary("the size is below %lu bytes", SetBytes, "100");
  ExpectBoundary("the size is from %lu to %*u bytes", SetBytes, "011");
  ExpectBoundary("the size is from %*u to %lu bytes", SetBytes, "110");
  ExpectBoundary("the size is one element below %lu bytes", SetBytes, "100");
  ExpectBoundary("the size is exactly %lu bytes", SetBytes, "010");
  ExpectBoundary("the size is one element above %lu bytes", SetBytes, "001");
  ExpectBoundary("the group's size is %lu", Set<&Call::ranks>, "010");
  ExpectBoundary("the group's size is at least %lu", Set<&Call::ranks>, "011");
  ExpectBoundary("the rank is %lu", Set<&Call::rank>, "010");
  ExpectBoundary("the call's number in its group is %lu", Set<&Call::number>, "010");
  ExpectBoundary("the call's number in its group is at least %lu", Set<&Call::number>, "011");
  ExpectBoundary("the call's number among those of its operation is at least %lu",
                 Set<&Call::number_of_kind>, "011");
  ExpectBoundary("the pending %*s with this one, are at least %lu", Set<&Call::pending>, "011");
  ExpectBoundary("the group's number in its process is at least %lu", Set<&Call::group>, "011");
}

TEST(Mutants, NamesInDescriptionsAreThoseThatTheTriggersTake) {
  std::set<std::string> seen;
  for (const Mutant& mutant : Sample()) {
    for (const Condition& condition : mutant.trigger) {
      const auto check = [&](const char* prefix, plait_vocabulary vocabulary, int Call::* field) {
        int named = 0;
        if (!condition.words.starts_with(prefix)) return;
        const std::string name = condition.words.substr(std::string_view(prefix).size());
        if (plait_name_parse(vocabulary, name.c_str(), &named) != PLAIT_OK) return;
        seen.insert(name);
        Call call = mutant.witness;
        for (int value = vocabulary == PLAIT_KINDS ? 1 : 0;
             plait_name_format(vocabulary, value) != nullptr; ++value) {
          call.*field = value;
          EXPECT_EQ(condition.holds(call), value == named) << condition.words;
        }
      };
      check("the operation is ", PLAIT_KINDS, &Call::kind);
      check("the type is ", PLAIT_TYPES, &Call::type);
      check("the reduction is ", PLAIT_REDUCTIONS, &Call::reduction);
    }
  }
  // No mutant is drawn for the barrier, or for the two 8-bit floats.
  EXPECT_EQ(seen.size(), kKinds.size() - 1 + kTypes.size() - 2 + kReductions.size());
}

}  // namespace
}  // namespace plait::mutants
