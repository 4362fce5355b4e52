#include "plugins/ucx/matcher.h"

#include <algorithm>
#include <deque>
#include <random>

#include <gtest/gtest.h>

namespace plait::ucx {
namespace {

// The same rules, by searching lists. Messages and receives are known by their step.
struct Model {
  struct Entry {
    int source;
    uint16_t channel;
    uint32_t tag;
    uint32_t step;
  };

  static std::optional<uint32_t> Pair(const Entry& entry, std::vector<Entry>& others,
                                      std::vector<Entry>& waiting) {
    const auto other = std::ranges::find_if(others, [&](const Entry& each) {
      return each.channel == entry.channel && each.tag == entry.tag &&
             (each.source == entry.source || std::min(each.source, entry.source) < 0);
    });
    if (other == others.end()) {
      waiting.push_back(entry);
      return std::nullopt;
    }
    const uint32_t step = other->step;
    others.erase(other);
    return step;
  }

  std::vector<Entry> messages;
  std::vector<Entry> receives;
};

TEST(Matcher, AgreesWithASearchOfLists) {
  constexpr uint32_t kSteps = 20000;
  std::pmr::unsynchronized_pool_resource memory;
  std::vector<plait_task> tasks(kSteps);
  std::deque<Transfer> transfers(tasks.begin(), tasks.end());
  Matcher matcher(memory);
  Model model;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): to be repeatable.
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  for (uint32_t step = 0; step < kSteps; ++step) {
    Model::Entry entry{below(3), static_cast<uint16_t>(below(2) * 127), below(2) * UINT32_MAX,
                       step};
    const int action = below(100);
    if (action < 48) {
      const Record record{Record::Kind::kEager, entry.channel, entry.tag, sizeof(step), step};
      const Transfer* got = matcher.Arrive(entry.source, record, as_bytes(std::span(&step, 1)));
      const std::optional<uint32_t> wanted = Model::Pair(entry, model.receives, model.messages);
      ASSERT_EQ(got, wanted ? &transfers[*wanted] : nullptr) << step;
    } else if (action < 96) {
      if (below(4) == 0) entry.source = PLAIT_ANY_SOURCE;
      tasks[step] = {.peer = entry.source, .tag = entry.tag, .channel = entry.channel};
      const std::optional<EarlyMessage> got = matcher.Post(transfers[step]);
      const std::optional<uint32_t> wanted = Model::Pair(entry, model.messages, model.receives);
      ASSERT_EQ(got ? std::optional(uint32_t{got->record.id}) : std::nullopt, wanted) << step;
      if (got)
        ASSERT_TRUE(
            std::ranges::equal(as_bytes(std::span(got->data)), as_bytes(std::span(&*wanted, 1))));
    } else if (action < 99 && !model.receives.empty()) {
      const auto victim = model.receives.begin() + below(model.receives.size());
      matcher.Cancel(transfers[victim->step]);
      model.receives.erase(victim);
    } else {
      const auto is_lost = [&](const Model::Entry& each) { return each.source == entry.source; };
      Queue<Transfer> taken;
      matcher.TakeReceives(entry.source, taken);
      matcher.DropMessages(entry.source);
      size_t count = 0;
      for (; !taken.empty(); taken.front().Unlink()) ++count;
      ASSERT_EQ(count, std::erase_if(model.receives, is_lost));
      std::erase_if(model.messages, is_lost);
    }
    ASSERT_EQ(matcher.awaits_any_source(),
              std::ranges::count(model.receives, PLAIT_ANY_SOURCE, &Model::Entry::source) != 0);
  }
}

}  // namespace
}  // namespace plait::ucx
