#include "core/growth/publisher.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "core/os/process.h"
#include "core/settings/settings.h"

namespace plait::core {
namespace {

constexpr uint64_t kTimeoutMs = kPublishTimeout / 1ms;

}  // namespace

Publisher::Publisher(JoinPoint point, bool is_rank_zero)
    : point_(std::move(point)), is_rank_zero_(is_rank_zero) {}

Publisher::~Publisher() {
  MutexLock lock(mutex);
  stopping_ = true;
  changed.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

void Publisher::PublishNow(const AdmissionRecord& record) {
  // A file's lock may be busy for longer than the background thread would wait.
  if (!point_.url.tcp) dialed_ = point_.Open(kStoreDialTimeout / 1ms);
  Publish(record);
}

void Publisher::Start(const AdmissionRecord& record) {
  if (settled_) return;
  thread_ = StartThread("plait-publish", [this, record] {
    for (Clock::duration pause = kMinBackoff;;
         pause = std::min<Clock::duration>(2 * pause, kRepublishInterval)) {
      try {
        Publish(record);
      } catch (const std::exception& error) {
        Debug(Cat("cannot yet publish the group at ", point_.ToString(), ": ", error.what()));
      }
      MutexLock lock(mutex);
      const auto over = [&]() PLAIT_REQUIRES(mutex) { return settled_ || stopping_; };
      if (Await(lock, Clock::now() + pause, over)) return;
    }
  });
}

void Publisher::Publish(const AdmissionRecord& record) {
  if (!point_.url.tcp) {
    Write(dialed_ ? *dialed_ : *point_.Open(kTimeoutMs), record);
    settled_ = true;
    return;
  }
  std::optional<Error> cannot_serve;
  if (!served_) {
    std::shared_ptr<Store> served;
    try {
      served = point_.Serve();
    } catch (const Error& error) {
      cannot_serve = error;
    }
    if (served) Write(*served, record);
    served_ = std::move(served);
  }
  settled_ = served_ && (!is_rank_zero_ || point_.names_this_host);
  if (settled_ || !is_rank_zero_) return;
  try {
    if (!dialed_) dialed_ = DialNamedStore();
    Write(*dialed_, record);
  } catch (const Error& error) {
    dialed_.reset();
    if (error.status() == PLAIT_ERROR_MISMATCH) throw;
    if (cannot_serve) Fail(cannot_serve->status(), cannot_serve->what());
  }
}

// A name server may be silent for many seconds, and nothing interrupts a look-up. So that has a
// thread of its own, which nobody waits for.
std::shared_ptr<Store> Publisher::DialNamedStore() {
  const HostPort& name = *point_.url.tcp;
  if (name.literal()) return point_.Open(kTimeoutMs);
  if (!lookup_.valid()) {
    const auto look_up = std::make_shared<std::packaged_task<std::vector<Address>()>>(
        [name] { return Address::Resolve(name); });
    auto answer = look_up->get_future();
    StartThread("plait-lookup", [look_up] { (*look_up)(); }).detach();
    lookup_ = std::move(answer);
  }
  if (lookup_.wait_for(kPublishTimeout) != std::future_status::ready) {
    Fail(PLAIT_ERROR_TIMEOUT, "the name server has not answered");
  }
  const std::vector<Address> addresses = lookup_.get();
  for (const Address& address : std::span(addresses).first(addresses.size() - 1)) {
    try {
      return point_.Open(kTimeoutMs, address);
    } catch (const Error& error) {
      Debug(error.what());
    }
  }
  return point_.Open(kTimeoutMs, addresses.back());
}

void Publisher::Write(Store& store, const AdmissionRecord& record) const {
  const std::string key = ListeningKey(point_.name);
  const std::string text = record.Text();
  // If another writer comes in between, what it wrote is judged in turn.
  for (int tries = 0; tries < kMaxPublishRaces; ++tries) {
    const std::optional<std::string> old = store.Get(key);
    if (old == text || (old && IsSuperseded(record, *old)) || store.CompareSet(key, old, text)) {
      return;
    }
  }
  Fail(PLAIT_ERROR_SYSTEM, "something keeps changing the store's key ", Quote(key));
}

bool Publisher::IsSuperseded(const AdmissionRecord& record, const std::string& text) const {
  std::optional<AdmissionRecord> old;
  try {
    old = AdmissionRecord::Decode(text);
  } catch (const Error&) {
    return false;
  }
  // A rank 0 that was left out may still answer, for its earlier epoch.
  if (old->lineage == record.lineage && old->epoch <= record.epoch) return false;
  Link server(old->address, old->credentials(point_.secret));
  const bool lives = server.AwaitHandshake(Clock::now() + kPublishTimeout) ||
                     server.close_reason() == CloseReason::kWrongSecret;
  if (lives && old->lineage != record.lineage) {
    Fail(PLAIT_ERROR_MISMATCH, "another group already listens at ", point_.ToString(), " as ",
         Quote(point_.name), "; give this one another name or address");
  }
  return lives;
}

}  // namespace plait::core
