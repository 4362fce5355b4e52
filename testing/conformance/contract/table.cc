// The plugin's table, and the questions that it answers.
#include <cstring>

#include "testing/conformance/contract/driver.h"

namespace plait::conformance {
namespace {

CONTRACT_TEST(PLG_2, TableIsCompleteAndLasts, 1, 0) {
  const LoadedPlugin& plugin = LoadPlugin(rank);
  const plait_plugin& table = plugin.table;
  const auto texts = [&] {
    std::string all =
        std::string(table.name) + " " + (table.version != nullptr ? table.version : "");
    for (const auto* at = table.options; at != nullptr && *at != nullptr; ++at) all += (*at)->name;
    return all;
  };
  const auto provider = [&] {
    return table.extension == nullptr ? nullptr : CallPlugin("extension", [&] {
      return table.extension(PLAIT_MEMORY_PROVIDER_EXTENSION);
    });
  };
  const std::string first_texts = texts();
  const void* const first_provider = provider();
  for (const char* name : {"", "nobody.has_this.1", PLAIT_MEMORY_PROVIDER_EXTENSION "0"}) {
    if (table.extension == nullptr) break;
    EXPECT_TRUE(CallPlugin("extension", [&] { return table.extension(name); }) == nullptr)
        << "extension returned a table for the unknown name \"" << name << "\"";
  }
  for (int group = 0; group < 2; ++group) {
    if (table.probe != nullptr) {
      EXPECT_EQ(CallPlugin("probe", table.probe), PLAIT_OK) << "probe failed when called again";
    }
    Driver(rank).Close();
  }
  const size_t bytes = std::min<size_t>(table.struct_size, sizeof(table));
  EXPECT_TRUE(std::memcmp(plugin.original, &table, bytes) == 0 && texts() == first_texts)
      << "the plait_plugin, or a string in it, changed after the entry point had returned it";
  EXPECT_TRUE(provider() == first_provider) << "extension gave another memory provider than before";
}

// Every kind, type and reduction at many sizes.
std::vector<Spec> QuestionsForSupports() {
  std::vector<Spec> specs{{.kind = PLAIT_BARRIER, .count = 0, .type = PLAIT_BYTE}};
  for (const plait_kind kind : kCollectives) {
    for (const plait_type type : AllTypes()) {
      for (const plait_reduction reduction : ReductionsFor(type)) {
        for (uint64_t count = 1; count <= uint64_t{1} << 33; count *= 2) {
          specs.push_back({kind, count, type, Reduces(kind) ? reduction : PLAIT_SUM});
          if (!Reduces(kind) || !IsFloat(type)) continue;
          specs.push_back(
              {.kind = kind, .count = count, .type = type, .reduction = reduction, .scale = 0.5});
        }
        if (!Reduces(kind)) break;
      }
    }
  }
  return specs;
}

plait_task TaskFor(const Spec& spec) {
  return {.struct_size = sizeof(plait_task),
          .kind = spec.kind,
          .count = spec.count,
          .type = spec.type,
          .reduction = spec.reduction,
          .scale = spec.scale.value_or(1),
          .provider = accelerator != nullptr ? &accelerator->provider() : nullptr,
          .element_bytes = static_cast<uint64_t>(BytesOf(spec.type))};
}

// Asks `supports` with arguments that differ by rank, as those of one call may. Rank 0 is the root,
// and works in place on aligned buffers. The other ranks' buffers are not aligned, and their blocks
// in a "V" form are short.
bool SupportsOnThisRank(Rank& rank, Driver& driver, const Spec& spec, const Buffer& buffer) {
  const int self = rank.number();
  const plait_kind kind = spec.kind;
  const plait_fingerprint fingerprint{};
  plait_task task = TaskFor(spec);
  task.fingerprint = &fingerprint;
  task.stream = Placed(Op(kind)).stream;
  task.device = Placed(Op(kind)).device;
  const uint64_t skew = accelerator != nullptr ? task.element_bytes : 1;
  if (self == 0 || !RootSends(kind)) task.input = buffer.at(self * skew);
  if (self == 0 || !RootReceives(kind)) {
    task.output = buffer.at(self == 0 && HasInPlaceForm(kind) ? 0 : 256 + self * skew);
  }
  std::vector<uint64_t> counts(rank.size(), 1);
  std::vector<uint64_t> offsets(rank.size());
  if (kind != PLAIT_ALLTOALLV || self == 0) counts[0] = spec.count;
  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), uint64_t{0});
  if (HasVariableCounts(kind)) task.count = kind == PLAIT_ALLTOALLV ? 0 : counts[self];
  if (HasVariableCounts(kind) && HasInputBlocks(kind)) {
    task.input_counts = counts.data();
    task.input_offsets = offsets.data();
  }
  if (HasVariableCounts(kind) && HasOutputBlocks(kind)) {
    task.output_counts = counts.data();
    task.output_offsets = offsets.data();
  }
  return driver.Supports(task);
}

CONFORMANCE_TEST(PLG_3, SupportsAnswersAlikeOnEveryRank, .fewest_ranks = 2, .most_ranks = 3,
                 .drives_plugin = true) {
  const LoadedPlugin& plugin = LoadPlugin(rank);
  if (plugin.table.supports == nullptr) return rank.Skip("the plugin has no supports function");
  const std::vector<Spec> specs = QuestionsForSupports();
  std::string in_general;
  for (const Spec& spec : specs) {
    const plait_task task = TaskFor(spec);
    in_general += CallPlugin("supports, with null pointers", [&] {
      return plugin.table.supports(nullptr, &task) != 0 ? 'y' : 'n';
    });
  }
  const Buffer buffer(PLAIT_BYTE, 512, {});
  Driver driver(rank);
  std::string answers;
  for (const Spec& spec : specs)
    answers += SupportsOnThisRank(rank, driver, spec, buffer) ? 'y' : 'n';
  EXPECT_TRUE(answers[0] == 'y' || !plugin.Has(PLAIT_CAPABILITY_SELF_CHECKING))
      << "the plugin declares self_checking, but supports refuses the barrier";
  // The suite and `plait info` learn what is native from the general answers.
  for (size_t i = 0, end = 0; i < specs.size(); i = end) {
    while (end < specs.size() && specs[end].kind == specs[i].kind) ++end;
    EXPECT_TRUE(answers.find('y', i) >= end || in_general.find('y', i) < end)
        << "supports takes " << plait_name_format(PLAIT_KINDS, specs[i].kind)
        << " in a group, but never when it is asked with a null transport";
  }
  if (rank.number() == 0) rank.SetKey("answers", answers);
  const std::string roots = rank.WaitForKey("answers");
  const size_t at = std::ranges::mismatch(answers, roots).in1 - answers.begin();
  ASSERT_TRUE(at == answers.size())
      << "supports " << (answers[at] == 'y' ? "takes " : "refuses ") << Describe(specs[at])
      << " here, but not on rank 0, whose buffers and own block differ";
  driver.StoreBarrier();
  driver.Close();
}

// Rank 1 gives up before it opens the plugin, then at its first allgather, and so on. Each time,
// rank 0's `open` must return from wherever it is waiting.
CONTRACT_TEST(PLG_4, OpenEndsWhenARankFails, 2, 0) {
  constexpr int kMostAllgathers = 8;
  const LoadedPlugin& plugin = LoadPlugin(rank);
  for (int step = 0; step <= kMostAllgathers; ++step) {
    const Opening opening(rank, rank.number() == 1 ? step : Opening::kNever);
    const plait_status status = opening.status.value_or(PLAIT_ERROR_ABORTED);
    if (opening.check_status != PLAIT_OK) {
      ASSERT_TRUE(status == opening.check_status || status == opening.allgather_status)
          << "setup->check failed with " << StatusName(opening.check_status)
          << ", but open returned " << StatusName(status);
    }
    ASSERT_TRUE(opening.allgather_status == PLAIT_OK || status != PLAIT_OK)
        << "setup->allgather failed, but open succeeded";
    const std::string word = "gave up at " + std::to_string(step);
    if (rank.number() == 1) rank.SetKey(word, opening.gave_up ? "yes" : "no");
    const bool gave_up = rank.WaitForKey(word) == "yes";
    rank.StoreBarrier(word);
    if (status == PLAIT_OK) CallPlugin("close", [&] { plugin.table.close(opening.transport); });
    // Stops even if this open failed: a library that starts only once, as MPI does, may refuse from
    // now on.
    if (!gave_up) return;
  }
}

// Each round, rank 1's fingerprint differs in one bit of another word.
CONTRACT_TEST(PLG_16, EveryWordOfAFingerprintIsCompared, 2, PLAIT_CAPABILITY_SELF_CHECKING) {
  for (int word = 0; word < 4; ++word) {
    Driver driver(rank);
    Task& barrier = driver.Collective(PLAIT_BARRIER, 0);
    plait_fingerprint others = barrier.fingerprint;
    (rank.number() == 1 ? barrier.fingerprint : others).words[word] ^= uint64_t{1} << 21 * word;
    driver.Post({&barrier});
    driver.Await({&barrier});
    ASSERT_TRUE(barrier.EndedWith(PLAIT_ERROR_MISMATCH))
        << "where the ranks' fingerprints differ in word " << word;
    EXPECT_EQ(barrier.outcome.peer, rank.At(1)) << "a mismatch names the wrong peer";
    EXPECT_TRUE(barrier.peer_fingerprint &&
                std::ranges::equal(barrier.peer_fingerprint->words, others.words))
        << "the outcome of a mismatch lacks the peer's fingerprint";
    driver.StoreBarrier();
    driver.Close();
  }
}

}  // namespace
}  // namespace plait::conformance
