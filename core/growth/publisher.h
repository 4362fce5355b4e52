// Keeps a listening group's record where newcomers look for it.
//
// A file or a caller's store is written once. A TCP store dies with its server, so the first member
// on each host serves one. If the address names a host where rank 0 does not serve, rank 0 also
// keeps writing to it: a replacement may come up there, and know no other host.
#pragma once

#include <future>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "core/growth/join_point.h"
#include "core/growth/protocol.h"
#include "core/os/monitor.h"

namespace plait::core {

class Publisher : Monitor {
 public:
  Publisher(JoinPoint point, bool is_rank_zero);
  ~Publisher();

  // Publishes on the calling thread. Throws if newcomers could not find the record.
  void PublishNow(const AdmissionRecord& record);
  // Publishes on a thread of its own, for as long as there is more to do. Call it once.
  void Start(const AdmissionRecord& record);

 private:
  // Sets `settled_` once there is no more to do. Throws if the record is in no store.
  void Publish(const AdmissionRecord& record);
  // Throws unless the store that the address names can be reached now.
  std::shared_ptr<Store> DialNamedStore();
  void Write(Store& store, const AdmissionRecord& record) const;
  // Whether `text` is another record, which must stay. Throws if that is another group's.
  bool IsSuperseded(const AdmissionRecord& record, const std::string& text) const;

  const JoinPoint point_;
  const bool is_rank_zero_;
  // Once the thread has started, it alone uses these four.
  std::shared_ptr<Store> served_;
  std::shared_ptr<Store> dialed_;
  std::future<std::vector<Address>> lookup_;
  bool settled_ = false;
  bool stopping_ PLAIT_GUARDED_BY(mutex) = false;
  std::thread thread_;
};

}  // namespace plait::core
