// One rank of a job that spans hosts. It says what happened to it, for a script to judge.
#include <cstdio>
#include <fstream>

#include <gflags/gflags.h>

#include "plait/plait.hpp"
#include "testing/conformance/exercise.h"

DEFINE_string(backend, "", "");
DEFINE_string(options, "", "");
DEFINE_string(rendezvous, "", "");
DEFINE_int32(timeout_ms, 30000, "");
DEFINE_string(split, "", "A letter for each rank. Also split by those, and name the backend.");
DEFINE_uint64(count, 70001, "Of each collective.");
DEFINE_string(only, "", "Run this kind of collective alone.");
DEFINE_int32(burst, 0, "Last, rank 0 sends this many messages to rank 1, and leaves at once.");
DEFINE_uint64(burst_bytes, 30000, "Of each.");
DEFINE_string(shrink_after, "", "Read this pipe before shrinking.");
DEFINE_string(exit_after, "", "Read this pipe after shrinking.");
DEFINE_string(ready, "",
              "Write this file, then go on until the group fails, and try to shrink it.");

namespace plait::conformance {
namespace {

void Set(const std::string& line) {
  std::printf("%s\n", line.c_str());
  std::fflush(stdout);
}

void Work(const Group& group) {
  for (const plait_kind kind : kCollectives) {
    if (!FLAGS_only.empty() && FLAGS_only != plait_name_format(PLAIT_KINDS, kind)) continue;
    const auto result =
        Works(group, {.kind = kind, .count = FLAGS_count, .root = group.size() - 1});
    if (!result) throw Error(PLAIT_ERROR_SYSTEM, result.message());
  }
}

void WorkUntilFailure(const Group& world, const std::string& name) {
  constexpr std::chrono::seconds kTimeout(2);
  const Exercise exercise(world, {.count = FLAGS_count});
  try {
    world.Barrier();
    if (world.rank() == 0) std::ofstream(FLAGS_ready) << "ready\n";
    for (;;) {
      world.Run(Op(exercise.op()).Timeout(kTimeout));
      if (!exercise.Verify()) throw std::runtime_error("a result is wrong");
    }
  } catch (const Error& error) {
    Set(name + " ended with " + plait_name_format(PLAIT_STATUSES, error.status()) + ": " +
        error.what());
  }
  if (!FLAGS_shrink_after.empty()) std::ifstream(FLAGS_shrink_after).get();
  const Group shrunk = world.Shrink({.timeout = kTimeout});
  Work(shrunk);
  Set(name + " went on among " + std::to_string(shrunk.size()) + " with " + shrunk.backend());
  if (!FLAGS_exit_after.empty()) std::ifstream(FLAGS_exit_after).get();
}

void Burst(const Group& world) {
  const uint64_t bytes = FLAGS_burst_bytes;
  for (int i = 0; i < FLAGS_burst && world.rank() < 2; ++i) {
    const Message message =
        world.rank() == 0 ? Message::To(0, 1, bytes, i) : Message::From(1, 0, bytes, i);
    world.Run(message.op());
    if (!message.Verify()) throw std::runtime_error("a message is wrong");
  }
}

int Main() {
  try {
    const Group world = Group::Create({.backend = FLAGS_backend,
                                       .options = FLAGS_options,
                                       .timeout = std::chrono::milliseconds(FLAGS_timeout_ms),
                                       .rendezvous = FLAGS_rendezvous});
    const std::string name = "rank " + std::to_string(world.rank());
    Work(world);
    Set(name + " of " + std::to_string(world.size()) + " works with " + world.backend() + ".");
    if (!FLAGS_split.empty()) {
      const Group part = world.Split(FLAGS_split.at(world.rank()), 0);
      Work(part);
      Set(name + "'s part works with " + part.backend() + ".");
    }
    Burst(world);
    if (!FLAGS_ready.empty()) WorkUntilFailure(world, name);
    return 0;
  } catch (const std::exception& error) {
    Set(std::string("error: ") + error.what());
    return 1;
  }
}

}  // namespace
}  // namespace plait::conformance

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return plait::conformance::Main();
}
