// One rank of a job that shrinks and admits until it is killed, and says what each group is.
#include <cstdio>

#include <gflags/gflags.h>

#include "plait/plait.hpp"

DEFINE_string(options, "", "");
DEFINE_string(rendezvous, "", "");
DEFINE_bool(join, false, "");
DEFINE_string(merge, "", "Merge into the group that listens there.");

namespace plait {
namespace {

Group Start() {
  const GroupConfig config{.options = FLAGS_options,
                           .timeout = std::chrono::seconds(30),
                           .rendezvous = FLAGS_rendezvous};
  if (FLAGS_join) return Group::Join(config);
  Group world = Group::Create(config);
  if (!FLAGS_merge.empty()) return world.Merge({.rendezvous = FLAGS_merge});
  world.Listen();
  return world;
}

Group WorkUntilChange(const Group& group) {
  try {
    int32_t members = 1;
    group.Run(Allreduce(&members, &members, 1));
    std::printf("rank %d of %d works with %s.\n", group.rank(), members, group.backend().c_str());
    std::fflush(stdout);
    for (;;) {
      group.Waiting(std::chrono::seconds(10));
      if (Group grown = group.Admit()) return grown;
    }
  } catch (const Error&) {
    return group.Shrink();
  }
}

}  // namespace
}  // namespace plait

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  try {
    for (plait::Group group = plait::Start();;) group = plait::WorkUntilChange(group);
  } catch (const std::exception& error) {
    std::printf("error: %s\n", error.what());
    return 1;
  }
}
