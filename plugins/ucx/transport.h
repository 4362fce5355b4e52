// One group's links, and the workers under them.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <vector>

#include "plugins/boundary/timer.h"
#include "plugins/ucx/link.h"

namespace plait::ucx {

class Transport {
 public:
  explicit Transport(const plait_setup& setup);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport();

  void Post(const plait_task& task);
  bool Progress();
  int Arm();
  void Cancel(const plait_task& task);
  void FailPeer(int peer);
  void Abort() { aborted_ = true; }
  // Fails every task, pending or new.
  void Shut(plait_status status, const char* why);

 private:
  Link& LinkTo(int peer);
  bool PollWorkers();
  bool ReadMailbox();
  void ReadIntroductions();
  bool PlaceReceives();
  bool PlaceFromAny(const plait_task& task);
  void Flush();

  Station station_;
  plugin::Timer timer_;
  std::vector<std::string> addresses_;
  std::vector<Route> routes_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Link*> used_;
  // By tag: a receive from any source, which may be served by any worker and so probes them all,
  // and the receives that were posted after it.
  std::map<ucp_tag_t, std::deque<const plait_task*>> unplaced_;
  bool placing_due_ = false;
  size_t first_to_probe_ = 0;

  int polls_until_all_ = 0;
  Clock::time_point mail_due_;
  int fruitless_armings_ = 0;
  bool timer_set_ = false;
  std::atomic<bool> aborted_ = false;
  plait_status status_ = PLAIT_OK;
  std::string why_;
};

}  // namespace plait::ucx
