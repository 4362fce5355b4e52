#include "rpc/shutdown.h"

#include "rpc/worker.h"

namespace plait::rpc::detail {

void GracefulShutdown::OnReport(int32_t sender, uint64_t round, bool was_quiet) {
  const MutexLock lock(mutex_);
  rounds_[round].heard.insert(sender);
  rounds_[round].was_quiet &= was_quiet;
}

std::vector<int32_t> GracefulShutdown::MissingReports(uint64_t round) {
  const MutexLock lock(mutex_);
  std::vector<int32_t> missing;
  for (const int32_t peer : worker_.directory.live()) {
    if (!rounds_[round].heard.contains(peer)) missing.push_back(peer);
  }
  return missing;
}

void GracefulShutdown::Run(Time deadline) {
  Scheduler& scheduler = worker_.scheduler;
  const auto activity = [&] { return worker_.calls.total() + scheduler.total_jobs(); };
  const auto give_up = [](const std::string& why) {
    throw Error(PLAIT_ERROR_TIMEOUT, "the shutdown timed out, since " + why);
  };
  std::optional<uint64_t> before;
  for (uint64_t round = 0;; ++round) {
    uint64_t now = 0;
    const auto is_idle = [&] {
      now = activity();
      return worker_.calls.are_all_done() && scheduler.is_idle() && now == activity();
    };
    if (!scheduler.Await(is_idle, deadline, true)) give_up("this worker still had work");
    const bool was_quiet = before == now;
    before = now;
    worker_.SendToAll({Kind::kShutdown, {round, was_quiet ? 1U : 0U}});
    OnReport(worker_.self, round, was_quiet);

    if (!scheduler.Await([&] { return MissingReports(round).empty(); }, deadline, true)) {
      std::string names;
      for (const int32_t peer : MissingReports(round)) {
        names += (names.empty() ? "" : ", ") + worker_.NameOf(peer);
      }
      give_up(names + " had not finished");
    }
    const MutexLock lock(mutex_);
    if (rounds_.extract(round).mapped().was_quiet) break;
  }
  Transport& transport = worker_.router.only_transport();
  transport.WatchSends();
  scheduler.Await([&] { return transport.has_sent_all(); }, deadline);
}

}  // namespace plait::rpc::detail
