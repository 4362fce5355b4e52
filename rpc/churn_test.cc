// Workers join, leave and are killed at random, while the others call each other.
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <random>

#include <gflags/gflags.h>

#include "testing/harness/engines.h"
#include "testing/rpc/test_worker.h"
#include "testing/soak/usage.h"

DEFINE_string(backend, "shm", "The backend of every worker.");
DEFINE_uint32(seed, 1, "Chooses who comes and goes, how, and when. An even one meets at a file.");
DEFINE_int32(changes, 40, "How many times a worker comes or goes.");
DEFINE_int32(visits, plait::testing::kSanitized ? 3 : 20,
             "How many workers come and go before memory is measured, and after.");

namespace plait::rpc {
namespace {

using namespace plait::testing;
using namespace std::chrono_literals;

// The visitors come and go, and the residents stay. A visitor starts the job.
constexpr int32_t kVisitors = 3, kResidents = 2, kWorkers = kVisitors + kResidents;

// In memory that all processes share.
struct Shared {
  std::array<std::atomic<bool>, kWorkers> has_joined, must_leave;
  std::atomic<int> callers, finished;
  std::atomic<uint64_t> rounds, visitors_answers;
};

Shared& MakeShared() {
  return *new (mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
                    0)) Shared{};
}

GroupConfig FreshConfig() {
  const std::string fresh = FLAGS_seed % 2 != 0 ? FreshTcpUrl() : "file://" + FreshPath();
  return {.backend = FLAGS_backend, .timeout = 20s, .rendezvous = fresh};
}

// Counts how often each of a resident's numbered calls ran.
class Ledger {
 public:
  Options WithFunction() {
    const auto record = [this](Message given, const Reply& reply) {
      const std::lock_guard lock(mutex_);
      EXPECT_TRUE(seen_.insert(given.bytes).second) << "call " << given.bytes << " ran twice";
      reply.Send(std::move(given));
    };
    return {{{"record", record}}, 4, 20s};
  }

 private:
  std::mutex mutex_;
  std::set<std::string> seen_;
};

// Calls of every size, a reference and a backward pass, all in flight at once.
void Exercise(TestWorker& worker, int32_t callee, const std::string& label, std::mt19937& random) {
  const Context context(*worker);
  const Scalar x = Number(3);
  const Ref square = worker->Remote(callee, "relay", {"", {Pack(x)}});
  std::vector<std::pair<Message, Future>> calls;
  for (const size_t bytes : {size_t{8}, size_t{40'000}, size_t{1} << (10 + random() % 11)}) {
    const auto data = std::make_shared<std::string>(bytes, static_cast<char>(random()));
    const std::string padding(random() % 4 == 0 ? 20'000 : 0, ' ');
    Message message{label + "/" + std::to_string(calls.size()),
                    {{{data, data->data()}, bytes, padding}},
                    {square}};
    calls.emplace_back(message, worker->Call(callee, "record", message));
  }
  Context::Backward(*worker, context.id(), {square.Fetch().Wait().tensors.at(0).variable});
  EXPECT_EQ(ScalarOf(Context::GradientsOf(*worker, context.id()).at(x.get()).gradient)->value, 6);
  const auto view = [](const Tensor& tensor) {
    return std::string_view(static_cast<const char*>(tensor.data.get()), tensor.bytes);
  };
  for (const auto& [sent, future] : calls) {
    const Message& answer = future.Wait();
    EXPECT_EQ(answer.bytes, sent.bytes);
    EXPECT_TRUE(view(answer.tensors.at(0)) == view(sent.tensors[0])) << sent.bytes;
    EXPECT_EQ(answer.refs.at(0).id(), square.id());
  }
}

// A call to a resident must not fail. One to a visitor may, but not by timing out.
void KeepCalling(TestWorker& worker, Shared& shared, bool calls_visitors, uint32_t seed) {
  std::mt19937 random(seed);
  const std::string label = std::to_string(++shared.callers) + "/";
  for (uint64_t round = 0; !shared.must_leave[worker->self()]; ++round) {
    const auto callee = static_cast<int32_t>(calls_visitors ? random() % kVisitors
                                                            : kVisitors + random() % kResidents);
    try {
      if (shared.has_joined[callee]) {
        Exercise(worker, callee, label + std::to_string(round), random);
        ++(calls_visitors ? shared.visitors_answers : shared.rounds);
      }
    } catch (const Error& error) {
      const bool is_gone =
          error.status() == PLAIT_ERROR_PEER_LOST || error.status() == PLAIT_ERROR_NOT_FOUND;
      ASSERT_TRUE(calls_visitors && is_gone) << "calling " << callee << ": " << error.what();
    }
    if (calls_visitors) std::this_thread::sleep_for(1ms);
  }
}

void RunWorker(int32_t id, const GroupConfig& config, Shared& shared, uint32_t seed) {
  Ledger ledger;
  TestWorker worker(id, config, ledger.WithFunction());
  shared.has_joined[id] = true;
  {
    std::jthread to_visitors;
    if (id >= kVisitors)
      to_visitors = std::jthread([&] { KeepCalling(worker, shared, true, seed); });
    KeepCalling(worker, shared, false, seed);
  }
  if (id >= kVisitors) {
    ++shared.finished;
    EXPECT_TRUE(Eventually([&] { return shared.finished >= kResidents; }));
    EXPECT_TRUE(ComesToHoldNothing(worker));
    EXPECT_TRUE(Eventually([&] { return worker->workers().begin()->first >= kVisitors; }));
  }
  if (seed % 3 != 0) worker->Shutdown(20s);
}

TEST(Churn, DisturbsNoCallBetweenTheOthers) {
  const GroupConfig config = FreshConfig();
  Shared& shared = MakeShared();
  std::mt19937 random(FLAGS_seed);
  std::array<pid_t, kWorkers> pids{};
  const auto start = [&](int32_t id) {
    shared.must_leave[id] = false;
    pids[id] = Fork([&, seed = random()] { RunWorker(id, config, shared, seed); });
  };
  const auto end = [&](int32_t id, bool kills) {
    shared.must_leave[id] = true;
    if (kills) kill(pids[id], SIGKILL);
    const int status = Reap(std::exchange(pids[id], 0));
    EXPECT_TRUE(status == 0 || (kills && status == SIGKILL)) << "worker " << id << ": " << status;
    shared.has_joined[id] = false;
  };
  for (const int32_t id : {0, kVisitors, kVisitors + 1}) {
    start(id);
    ASSERT_TRUE(Eventually([&] { return shared.has_joined[id].load(); }));
  }
  for (int change = 0; change < FLAGS_changes && !HasFailure(); ++change) {
    const auto id = static_cast<int32_t>(random() % kVisitors);
    const bool kills = random() % 2 == 0;
    pids[id] == 0 ? start(id) : end(id, kills);
    // Often within a change that is under way.
    std::this_thread::sleep_for(random() % 1000 * (random() % 2 == 0 ? 20us : 200us));
  }
  for (int32_t id = 0; id < kVisitors; ++id) {
    if (pids[id] != 0) end(id, false);
  }
  for (std::atomic<bool>& each : shared.must_leave) each = true;
  for (int32_t id = kVisitors; id < kWorkers; ++id) end(id, false);
  EXPECT_GT(shared.rounds, 0U);
  std::printf("%lu rounds of calls to residents, and %lu to visitors\n", shared.rounds.load(),
              shared.visitors_answers.load());
}

std::chrono::nanoseconds ProcessorTime() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// One after another, each under a new name. Every third ends without a word.
void Visit(const GroupConfig& config, int32_t first_id) {
  for (int32_t id = first_id; id < first_id + FLAGS_visits; ++id) {
    EXPECT_EQ(Reap(Fork([&] {
                TestWorker worker(id, config);
                const Context context(*worker);
                const Ref first = worker->Remote(0, "echo", {});
                const Ref second = worker->Remote(1, "echo", {.refs = {first}});
                second.Fetch().Wait();
                if (id % 3 == 0) _exit(0);
                worker->Shutdown();
              })),
              0);
  }
}

TEST(Churn, LeavesMemoryFlatAndTheWorkersIdle) {
  const GroupConfig config = FreshConfig();
  const Signals signals;
  const auto stay = [&](int32_t id) {
    TestWorker worker(id, config);
    const auto settle = [&](const std::string& after) {
      signals.Wait(after);
      EXPECT_TRUE(Eventually([&] { return worker->workers().size() == 2; }));
      EXPECT_TRUE(ComesToHoldNothing(worker));
    };
    // Nested calls start the threads that a busy moment would otherwise start later.
    worker->Call(id, "relay", {std::string(8, static_cast<char>(id))}).Wait();
    signals.Set("joined " + std::to_string(id));
    settle("warm");
    const Usage before = Usage::Now();
    signals.Set("measured " + std::to_string(id));
    settle("visited");
    const std::chrono::nanoseconds used = ProcessorTime();
    std::this_thread::sleep_for(1s);
    // Only a thread that spins comes near this.
    EXPECT_LT(ProcessorTime() - used, 200ms);
    const Usage after = Usage::Now();
    std::printf("worker %d: %+ld bytes, %+ld descriptors, %+ld threads; %ld us of an idle second\n",
                id, after.heap_bytes - before.heap_bytes, after.descriptors - before.descriptors,
                after.threads - before.threads, (ProcessorTime() - used) / 1us);
    before.ExpectNoGrowth();
    signals.Set("checked " + std::to_string(id));
    signals.Wait("checked " + std::to_string(1 - id));
  };
  const std::array residents{Fork([&] { stay(0); }), Fork([&] { stay(1); })};
  for (const char* each : {"joined 0", "joined 1"}) signals.Wait(each);
  Visit(config, 2);
  signals.Set("warm");
  for (const char* each : {"measured 0", "measured 1"}) signals.Wait(each);
  Visit(config, 2 + FLAGS_visits);
  signals.Set("visited");
  for (const pid_t resident : residents) EXPECT_EQ(Reap(resident), 0);
}

}  // namespace
}  // namespace plait::rpc

int main(int count, char** words) {
  ::testing::InitGoogleTest(&count, words);
  gflags::ParseCommandLineFlags(&count, &words, true);
  return RUN_ALL_TESTS();
}
