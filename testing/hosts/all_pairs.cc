// One rank of a job in which every two ranks talk, by an all-to-all and by sends. It says what that
// cost, or how it failed, for a script to judge.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>

#include <gflags/gflags.h>

#include "plait/plait.hpp"

DEFINE_string(backend, "", "");
DEFINE_int32(timeout_ms, 30000, "");
DEFINE_int32(count, 4096, "The words for each peer in the all-to-all.");
DEFINE_bool(any_source, false, "Rank 0 receives from any source, and only accepts connections.");
DEFINE_string(exhaust, "", "Rank 0 uses up its descriptors or mappings once it has the group.");

namespace plait {
namespace {

int64_t Entries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

int64_t Lines(const char* path, std::string_view having = "") {
  std::ifstream file(path);
  int64_t count = 0;
  for (std::string line; std::getline(file, line);) count += line.find(having) != line.npos ? 1 : 0;
  return count;
}

void Exhaust(const std::string& what) {
  if (what == "descriptors") {
    while (open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0) continue;
  } else if (what == "mappings") {
    // Neighbors with different permissions are separate mappings.
    for (int protection = PROT_NONE;
         mmap(nullptr, 1, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;) {
      protection ^= PROT_READ;
    }
  }
}

void ExpectFrom(const Group& world, int source, int32_t word) {
  if (word != source * world.size() + world.rank()) throw Error(PLAIT_ERROR_SYSTEM, "wrong data");
}

// With any_source, rank 0 sends only once it has heard from all.
void SendToAll(const Group& world) {
  const bool passive = FLAGS_any_source && world.rank() == 0;
  std::vector<int32_t> out(world.size());
  std::vector<int32_t> in(world.size());
  std::vector<Request> sends;
  const auto send = [&] {
    for (int peer = 0; peer < world.size(); ++peer) {
      out[peer] = world.rank() * world.size() + peer;
      if (peer != world.rank()) sends.push_back(world.Post(Send(&out[peer], 1, peer)));
    }
  };
  std::map<int, Request> receives;
  for (int peer = 0; peer < world.size(); ++peer) {
    if (peer == world.rank()) continue;
    receives.emplace(peer, world.Post(Recv(&in[peer], 1, passive ? PLAIT_ANY_SOURCE : peer)));
  }
  if (!passive) send();
  for (auto& [place, receive] : receives) {
    const int source = receive.Wait().source;
    ExpectFrom(world, source, in[place]);
  }
  if (passive) send();
  for (Request& each : sends) each.Wait();
}

void ExchangeBlocks(const Group& world) {
  const size_t count = FLAGS_count;
  std::vector<int32_t> out(count * world.size());
  std::vector<int32_t> in(out.size());
  for (int peer = 0; peer < world.size(); ++peer) {
    std::fill_n(&out[peer * count], count, world.rank() * world.size() + peer);
  }
  world.Run(Op(PLAIT_ALLTOALL).Buffers(out.data(), in.data(), count));
  for (size_t i = 0; i < in.size(); ++i) ExpectFrom(world, static_cast<int>(i / count), in[i]);
}

// Segments and listening ports are the host's; the rest are this rank's.
void SayCost(const Group& world, int64_t descriptors_before) {
  const int64_t descriptors = Entries("/proc/self/fd");
  rusage use{};
  getrusage(RUSAGE_SELF, &use);
  std::printf(
      "done with %s: descriptors=%ld added=%ld "
      "threads=%ld mappings=%ld kib=%ld segments=%ld ports=%ld\n",
      world.backend().c_str(), descriptors, descriptors - descriptors_before,
      Entries("/proc/self/task"), Lines("/proc/self/maps"), use.ru_maxrss,
      Lines("/proc/sysvipc/shm") - 1, Lines("/proc/self/net/tcp", " 00000000:0000 0A "));
}

int Main() {
  try {
    const Group world = Group::Create(
        {.backend = FLAGS_backend, .timeout = std::chrono::milliseconds(FLAGS_timeout_ms)});
    const int64_t descriptors = Entries("/proc/self/fd");
    if (world.rank() == 0) Exhaust(FLAGS_exhaust);
    world.Barrier();
    SendToAll(world);
    ExchangeBlocks(world);
    world.Barrier();
    if (world.rank() == 0) SayCost(world, descriptors);
    world.Barrier();
    return 0;
  } catch (const Error& error) {
    std::printf("ended with %s: %s\n", plait_name_format(PLAIT_STATUSES, error.status()),
                error.what());
    return 1;
  }
}

}  // namespace
}  // namespace plait

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return plait::Main();
}
