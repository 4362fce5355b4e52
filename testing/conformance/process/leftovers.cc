// What a backend leaves behind: in the process, in the programs that it starts, and on the host.
#include <fcntl.h>

#include <cstdlib>
#include <set>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/process/facts.h"
#include "testing/conformance/process/files.h"
#include "testing/conformance/process/life_cycle.h"
#include "testing/conformance/process/usage.h"

namespace plait::conformance {
namespace {

// One group's life, from the same store each time. `in_use` is called while it is open.
void CycleGroup(Rank& rank, bool aborts, const std::function<void()>& in_use = [] {}) {
  rank.NoteProgress();
  const Group group = Group::Create(rank.config());
  for (const uint64_t count : kSmallAndLarge) {
    EXPECT_TRUE(Works(group, {.count = count})) << "in a group that was made from a used store";
    EXPECT_TRUE(PassesAround(group, count)) << "in a group that was made from a used store";
  }
  in_use();
  if (!aborts) return;
  static int meetings = 0;
  const Message in = Message::From(rank.number(), rank.At(-1), kKiB);
  rank.StoreBarrier("all may abort " + std::to_string(++meetings));
  const Request unmatched = group.Post(in.op());
  group.Abort();
  plait_request_wait(unmatched.get(), nullptr);
}

constexpr int kGroupsInAPeriod = 4;

// The world stays open, since the last group to close may take a library's leaks with it.
void ExpectNoLeak(Rank& rank, bool aborts, const Usage& least) {
  const auto cycle_groups = [&] {
    for (int group = 0; group < kGroupsInAPeriod; ++group) CycleGroup(rank, aborts);
    return least;
  };
  rank.world();
  cycle_groups();
  EXPECT_TRUE(NothingLeaks(rank,
                           aborts ? "aborts and destroys groups" : "creates and destroys groups",
                           15, cycle_groups));
}

CONFORMANCE_TEST(GRP_9, StoreIsReusedAndNothingLeaks) {
  ExpectNoLeak(rank, false,
               {.descriptors = kGroupsInAPeriod,
                .threads = kGroupsInAPeriod,
                .children = kGroupsInAPeriod,
                .mappings = kGroupsInAPeriod,
                .heap_bytes = kGroupsInAPeriod * 2048,
                .mapped_bytes = kGroupsInAPeriod * 16384,
                .pinned_bytes = kGroupsInAPeriod * 4096});
}

// Memory may leak here: a library that cannot cancel a send or receive has to abandon its buffers.
CONFORMANCE_TEST(GRP_9, AbortedGroupsLeakNothing, .fewest_ranks = 2, .most_ranks = 3) {
  ExpectNoLeak(
      rank, true,
      {.descriptors = kGroupsInAPeriod, .threads = kGroupsInAPeriod, .children = kGroupsInAPeriod});
}

std::set<int> InheritableDescriptors() {
  std::set<int> descriptors;
  for (const int descriptor : ListDescriptors()) {
#ifdef __SANITIZE_ADDRESS__
    // UBSan, which is built in beside ASan, opens a pipe for a moment on any thread.
    if (const std::string target = TargetOf(descriptor);
        target.empty() || target.starts_with("pipe:"))
      continue;
#endif
    if (fcntl(descriptor, F_GETFD) == 0) descriptors.insert(descriptor);
  }
  return descriptors;
}

std::set<int> inheritable_at_first;

void NoteInheritable(int /*rank*/, int /*size*/) {
  inheritable_at_first = InheritableDescriptors();
}

CONFORMANCE_TEST(PRC_6, DescriptorsCloseOnExec, .needs = PLAIT_CAPABILITY_CLOSE_ON_EXEC,
                 .most_ranks = 3, .before_loading = NoteInheritable) {
  RunLifeCycle(
      rank, DrawLifeCycleCalls(rank, 1), [](StepThread /*thread*/, const std::string& step) {
        for (const int descriptor : InheritableDescriptors()) {
          if (!inheritable_at_first.insert(descriptor).second) continue;
          ADD_FAILURE() << "during " << step << ", descriptor " << descriptor << " was opened on "
                        << TargetOf(descriptor) << " without close-on-exec, so every program that "
                        << "the application starts would inherit it";
        }
      });
}

void ExpectNoneLeft(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    ADD_FAILURE() << "the backend made " << name
                  << ", which still exists after every rank has destroyed its groups";
  }
}

CONFORMANCE_TEST(PRC_7, NoFilesAreLeft, .most_ranks = 2) {
  unsetenv("PLAIT_TRACE_DIR");  // Or the core writes a file for each failure.
  FileWatch from_the_start;
  RunLifeCycle(rank, DrawLifeCycleCalls(rank, 1),
               [&](StepThread /*thread*/, const std::string& /*step*/) { from_the_start.Look(); });
  rank.StoreBarrier("the first groups are gone");
  ExpectNoneLeft(from_the_start.Remaining(true));

  // By now a library has made what it keeps for the life of the process.
  FileWatch from_now;
  rank.StoreBarrier("watching");
  for (const bool aborts : {false, rank.size() > 1}) {
    CycleGroup(rank, aborts, [&] { from_now.Look(); });
  }
  rank.StoreBarrier("all groups are gone");
  ExpectNoneLeft(from_now.Remaining(false));
}

}  // namespace
}  // namespace plait::conformance
