// Follows the members of a job whose workers come and go, on a thread of its own.
//
// The members share a control group, which listens for newcomers. It carries no calls, since a
// shrink aborts it. Its rank 0 waits for newcomers, and the others wait for rank 0. After every
// admission or shrink, all take these steps. If one fails, they shrink, and begin again.
//
// 1. They exchange their names (roster.h). A newcomer that is refused leaves.
// 2. They make a subgroup for the calls, which no shrink of its parent disturbs.
// 3. A barrier shows that all have that subgroup, and each switches to it. A worker for which the
//    barrier fails keeps the subgroup, as skipped, since others may have switched.
// 4. A barrier shows that all have switched, so that anyone can call the newcomers.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "plait/mutex.hpp"
#include "rpc/entrance.h"
#include "rpc/roster.h"
#include "rpc/router.h"

namespace plait::rpc::detail {

struct Change : Roster {
  std::vector<Route> skipped;
};

class Membership {
 public:
  // Called on the membership's thread.
  class Listener {
   public:
    virtual void OnChange(Change change, Route route) = 0;
    virtual void OnExpelled(const Error& why) = 0;

   protected:
    ~Listener() = default;
  };

  Membership(const std::string& name, int32_t id, const GroupConfig& config);
  ~Membership() { Stop(); }

  // Gets into the job, up to step 3. `while_waiting` is as in Options.
  std::pair<Change, Route> Enter(const std::function<void()>& while_waiting);
  // Starts the thread, and returns after step 4.
  void Follow(Listener& listener, const std::function<void()>& while_waiting);
  // Makes the thread leave the job. Stop also waits for that.
  void RequestStop();
  void Stop();

  const Member& own() const { return own_.member; }

 private:
  // Steps 1 to 3. Nothing if only newcomers are left.
  std::optional<std::pair<Change, Route>> Agree();
  void Barrier(uint64_t timeout_ms) const;
  void Run(Listener& listener);
  void AwaitAdmission();
  // Tries until it succeeds or is to stop. Throws if the others have gone on without this worker.
  void Shrink();
  // Returns whether it is to stop.
  bool Pause(std::chrono::milliseconds time);
  void SetControl(Group control);

  Entrance entrance_;
  // For each step. A silent member is left out after two of these, and a newcomer waits for three.
  const std::chrono::milliseconds patience_;
  // Enter, and then the thread, alone uses these two.
  Standing own_;
  std::vector<Route> skipped_;

  Mutex mutex_;
  std::condition_variable changed_;
  // Replaced under the lock, and by the one thread that uses it without.
  Group control_{nullptr};
  bool is_known_to_all_ PLAIT_GUARDED_BY(mutex_) = false;
  bool is_stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  std::optional<Error> expulsion_ PLAIT_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace plait::rpc::detail
