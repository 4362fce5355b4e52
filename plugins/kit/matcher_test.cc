#include "plait/kit/matcher.h"

#include <algorithm>
#include <list>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "plait/plait.h"

namespace plait::kit {
namespace {

bool Matches(plait_key receive, plait_key message) {
  return (receive.peer == message.peer || receive.peer == PLAIT_ANY_SOURCE) &&
         receive.channel == message.channel && receive.tag == message.tag;
}

template <typename Node>
struct Waiting {
  plait_key key;
  Node node{};
};

// The model is two lists, which are searched from their oldest ends.
class MatcherModel {
 public:
  ~MatcherModel() { plait_matcher_clear(&matcher_); }

  void Receive(plait_key key) {
    const auto match =
        std::ranges::find_if(messages_, [&](const auto& each) { return Matches(key, each.key); });
    ASSERT_EQ(plait_matcher_take_message(&matcher_, key), NodeAt(messages_, match));
    if (match != messages_.end()) return void(messages_.erase(match));
    plait_matcher_add_receive(&matcher_, &receives_.insert(receives_.end(), {key})->node, key);
  }

  void Arrive(plait_key key) {
    const auto match =
        std::ranges::find_if(receives_, [&](const auto& each) { return Matches(each.key, key); });
    ASSERT_EQ(plait_matcher_take_receive(&matcher_, key), NodeAt(receives_, match));
    if (match != receives_.end()) return void(receives_.erase(match));
    plait_matcher_add_message(&matcher_, &messages_.insert(messages_.end(), {key})->node, key);
  }

  void Cancel(size_t choice) {
    if (receives_.empty()) return;
    const auto receive = std::next(receives_.begin(), choice % receives_.size());
    plait_matcher_remove_receive(&matcher_, &receive->node);
    receives_.erase(receive);
  }

  void Drop(size_t choice) {
    if (messages_.empty()) return;
    const auto message = std::next(messages_.begin(), choice % messages_.size());
    const auto behind = std::find_if(std::next(message), messages_.end(), [&](const auto& each) {
      return Matches(message->key, each.key);
    });
    ASSERT_EQ(plait_matcher_message_behind(&matcher_, &message->node), NodeAt(messages_, behind));
    plait_matcher_remove_message(&matcher_, &message->node);
    messages_.erase(message);
  }

  void ExpectSameLists() {
    ExpectSame(matcher_.receives, receives_);
    ExpectSame(matcher_.messages, messages_);
  }

 private:
  template <typename Node, typename Iterator>
  static Node* NodeAt(std::list<Waiting<Node>>& list, Iterator at) {
    return at == list.end() ? nullptr : &at->node;
  }

  static void ExpectSame(const plait_list& list, const auto& model) {
    const plait_link* link = list.first;
    for (const auto& each : model) {
      ASSERT_EQ(link, &each.node.link);
      link = link->next;
    }
    EXPECT_EQ(link, nullptr);
  }

  plait_matcher matcher_{};
  std::list<Waiting<plait_posted>> receives_;
  std::list<Waiting<plait_unexpected>> messages_;
};

TEST(Matcher, AgreesWithANaiveModel) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    MatcherModel model;
    // Few tags make long queues, and many make the tables grow.
    const uint32_t tags = 1U << seed % 10;
    for (int step = 0; step < 3000 && !HasFailure(); ++step) {
      plait_key key{static_cast<int32_t>(random() % 3), static_cast<uint32_t>(random() % 2),
                    static_cast<uint32_t>(random() % tags << seed % 24)};
      const uint32_t choice = random() % 10;
      if (choice == 0) {
        model.Cancel(random());
      } else if (choice == 1) {
        model.Drop(random());
      } else if (choice < (step / 500 % 2 != 0 ? 4 : 8)) {
        model.Arrive(key);
      } else {
        if (random() % 3 == 0) key.peer = PLAIT_ANY_SOURCE;
        model.Receive(key);
      }
    }
    model.ExpectSameLists();
  }
}

// Every operation walks one bucket, so this is what makes its time constant.
TEST(Table, KeepsItsBucketsShort) {
  constexpr uint32_t kCount = 1 << 14;
  for (const auto key_of : std::initializer_list<plait_key (*)(uint32_t)>{
           [](uint32_t /*i*/) { return plait_key{1, 2, 3}; },
           [](uint32_t i) { return plait_key{0, 0, i}; },
           [](uint32_t i) { return plait_key{0, 0, i << 18}; },
           [](uint32_t i) { return plait_key{0, i, 0}; },
           [](uint32_t i) { return plait_key{static_cast<int32_t>(i), 0, 0}; },
           [](uint32_t i) { return plait_key{static_cast<int32_t>(i % 128), 0, i / 128}; }}) {
    plait_table table{};
    std::vector<plait_entry> entries(kCount);
    for (uint32_t i = 0; i < kCount; ++i) plait_table_add(&table, &entries[i], key_of(i));
    std::vector<plait_entry*> buckets(table.buckets, table.buckets + table.bucket_count);
    buckets.push_back(table.only_bucket);
    for (const plait_entry* entry : buckets) {
      int length = 0;
      for (; entry != nullptr; entry = entry->next_key) ++length;
      ASSERT_LE(length, 12);
    }
    plait_table_clear(&table);
  }
}

}  // namespace
}  // namespace plait::kit
