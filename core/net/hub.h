// A listener, its links, and the thread that serves them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>

#include "core/net/link.h"

namespace plait::core {

using LinkId = uint64_t;

class Hub {
 public:
  // Runs on the hub's thread, with its lock held. If OnFrame throws, the link is dropped.
  class Handler {
   public:
    virtual void OnFrame(LinkId link, std::string_view frame) = 0;
    // `link` is closed after this.
    virtual void OnEnd(LinkId id, const Link& link) = 0;
    // Runs after every event. Returns when it next wants to run.
    virtual Time OnTick(Time /*now*/) { return kNever; }

   protected:
    ~Handler() = default;
  };

  // Listens at once. Connections wait until Start.
  explicit Hub(const Address& address);
  ~Hub() { Stop(); }

  void Start(Credentials credentials, Handler& handler);
  // Gives queued frames a moment to leave, then closes everything. Call it without the lock.
  void Stop();
  const Address& address() const { return address_; }

  // The lock guards the handler's state too, and the rest of these need it held.
  [[nodiscard]] std::unique_lock<std::mutex> Lock() { return std::unique_lock(mutex_); }
  LinkId Dial(const Address& address);
  // Does nothing if the link has ended.
  void Send(LinkId link, std::string_view frame);
  void Drop(LinkId link);
  // Null if it has ended.
  Link* Find(LinkId link);
  // Waits until `done` holds, looking after each event. False if the deadline came first.
  template <typename Predicate>
  bool Await(std::unique_lock<std::mutex>& lock, Time deadline, Predicate done) {
    // The standard library would overflow as it converts kNever from Plait's clock to its own.
    if (deadline != kNever) return changed_.wait_until(lock, deadline, done);
    changed_.wait(lock, done);
    return true;
  }
  void AwaitFlush(std::unique_lock<std::mutex>& lock);

 private:
  struct Entry {
    Link link;
    Time prove_by;
  };

  void Serve();
  void Accept(const Descriptor& listener, Time now);
  void Deliver(LinkId id, Link& link);
  Time Sweep(Time now);

  ClockKeeper clock_keeper_;
  Descriptor listener_;
  Address address_;
  Descriptor local_listener_;
  Doorbell bell_;
  Credentials credentials_;
  Handler* handler_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<LinkId, Entry> links_;
  LinkId next_id_ = 1;
  Time accept_after_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace plait::core
