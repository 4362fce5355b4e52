#include "testing/conformance/process/life_cycle.h"

#include <future>
#include <thread>

#include "testing/conformance/cases/support.h"
#include "testing/conformance/generator/space.h"

namespace plait::conformance {
namespace {

class LifeCycle {
 public:
  LifeCycle(Rank& rank, const AfterStep& after) : rank_(rank), after_(after) {}

  void Load() const {
    const std::string backend = rank_.config().backend;
    plait_backend_info info{sizeof(plait_backend_info)};
    Check(plait_backend_describe(backend.c_str(), &info));
    Done("the loading of the plugin");
    Check(plait_backend_probe(backend.c_str()));
    Done("the plugin's probe");
  }

  void Call(const Group& group, const std::vector<Spec>& calls, StepThread thread) const {
    for (const Spec& spec : calls) {
      Exercise(group, spec).Finish(group);
      after_(thread, Describe(spec));
    }
    // This also throws if a call has failed.
    group.Barrier();
    after_(thread, "a barrier");
  }

  // Each rank in turn is late enough for the others to go to sleep.
  void Sleep(const Group& group) const {
    for (const int late : {0, rank_.size() - 1}) {
      if (rank_.number() == late) std::this_thread::sleep_for(5ms);
      group.Barrier();
    }
    Done("a barrier that waited for a late rank");
  }

  void UseSecondThread(const Group& world, const std::vector<Spec>& calls) const {
    std::async(std::launch::async, [&] {
      after_(StepThread::kSecond, "the start of a thread");
      Call(world, calls, StepThread::kSecond);
      std::optional<Group> own = world.Subgroup(Range(0, rank_.size()));
      after_(StepThread::kSecond, "the creation of a subgroup");
      Call(*own, {{}}, StepThread::kSecond);
      rank_.StoreBarrier("the second thread is done");
      own.reset();
      after_(StepThread::kSecond, "the destruction of a subgroup");
    }).get();
    Done("calls on a second thread");
  }

  // Nobody waits in the core, so its progress thread runs the call and then the callback.
  void UseProgressThread(const Group& group, const std::vector<Spec>& calls) const {
    for (const Spec& spec : calls) {
      std::promise<void> called;
      std::function<void()> callback = [&] {
        after_(StepThread::kCallback, Describe(spec));
        called.set_value();
      };
      Op barrier(PLAIT_BARRIER);
      barrier.callback_context = &callback;
      barrier.callback = [](void* context, const plait_result* /*result*/) {
        (*static_cast<std::function<void()>*>(context))();
      };
      Exercise exercise(group, spec);
      exercise.Post(group);
      Request last = group.Post(barrier);
      called.get_future().wait();
      last.Wait();
      exercise.Finish(group);
    }
    Done("calls that the progress thread ran");
  }

  // Rank 0 has operations pending that the others never match.
  void Abort(const Group& group) const {
    const Exercise exercise(group, {.count = 70001});
    const Message out = Message::To(0, rank_.At(1), kMiB);
    const Message in = Message::From(0, rank_.At(-1), 8);
    rank_.StoreBarrier("all may abort");
    std::vector<Request> requests;
    if (rank_.number() == 0)
      requests = group.PostBatch(std::array{in.op(), out.op(), exercise.op()});
    rank_.StoreBarrier("rank 0 has posted");
    group.Abort();
    for (const Request& request : requests) plait_request_wait(request.get(), nullptr);
    Done("an abort");
  }

  // Rank 0 leaves, and the others go on writing to it.
  void LosePeer(std::optional<Group>& group) const {
    const Message out = Message::To(rank_.number(), 0, 8);
    const Message in = Message::From(rank_.number(), 0, 8);
    rank_.StoreBarrier("rank 0 may leave");
    if (rank_.number() != 0) {
      rank_.WaitForKey("rank 0 has left");
      // Only the process matters here, so nothing waits for the core to name the rank.
      for (Op op : {out.op(), out.op(), in.op()}) {
        plait_group_run(group->get(), &op.Timeout(20ms), nullptr);
      }
      Done("sends and receives with a rank that had left");
    }
    group.reset();
    Done("the destruction of a group");
    if (rank_.number() == 0) rank_.SetKey("rank 0 has left");
  }

  void Done(const std::string& step) const { after_(StepThread::kMain, step); }

 private:
  Rank& rank_;
  const AfterStep& after_;
};

}  // namespace

std::vector<Spec> DrawLifeCycleCalls(const Rank& rank, size_t types) {
  Campaign campaign = rank.campaign();
  campaign.groups = {rank.size()};
  const Space space(campaign);
  Random random(rank.seed(), rank.size());
  std::vector<Spec> calls;
  for (int kind = 0; kind < space.ValuesOf(kKind); ++kind) {
    for (const auto& [least, end] : {std::pair(8UL, 32 * kKiB), {64 * kKiB, kMiB}}) {
      std::vector<plait_type> chosen = AllTypes();
      random.Shuffle(chosen);
      chosen.resize(std::min(types, chosen.size()));
      for (const plait_type type : chosen) {
        Point point = AnyPoint();
        point[kKind] = kind;
        point[kType] = type;
        if (!space.Complete(point, random)) continue;
        calls.push_back(space.At(point, DrawBytes(least, end, BytesOf(type), random), random).spec);
      }
    }
  }
  return calls;
}

void RunLifeCycle(Rank& rank, const std::vector<Spec>& calls, const AfterStep& after) {
  const AfterStep noted = [&](StepThread thread, const std::string& step) {
    rank.NoteProgress();
    after(thread, step);
  };
  const LifeCycle tourist(rank, noted);
  // An odd stride meets both sizes.
  std::vector<Spec> some;
  for (size_t call = 0; call < calls.size(); call += 5) some.push_back(calls[call]);

  tourist.Load();
  std::optional<Group> world = Group::Create(rank.config());
  tourist.Done("the creation of the first group");
  tourist.Call(*world, calls, StepThread::kMain);
  tourist.Sleep(*world);
  tourist.UseSecondThread(*world, some);
  tourist.UseProgressThread(*world, some);
  std::optional<Group> doomed = world->Split(0, 0);
  tourist.Done("the creation of a second group");
  tourist.Call(*doomed, {{}}, StepThread::kMain);
  tourist.Abort(*doomed);
  doomed.reset();
  tourist.Done("the destruction of an aborted group");
  tourist.LosePeer(world);
}

}  // namespace plait::conformance
