#include "core/engine/engine.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/abi/guard.h"
#include "core/os/process.h"
#include "core/progress/background.h"
#include "core/progress/wait.h"

namespace plait::core {

std::shared_ptr<Engine> Engine::Make(const Backend& backend, const Transports& transports,
                                     const DeviceTransport& on_device,
                                     const std::shared_ptr<Membership>& membership,
                                     EngineConfig config) {
  auto engine =
      std::make_shared<Engine>(backend, transports, on_device, membership, std::move(config));
  Background::Register(*engine, transports.needs_idle_progress());
  membership->Listen([raw = engine.get()](Event::Kind kind) { raw->OnEvent(kind); });
  return engine;
}

Engine::Engine(const Backend& backend, const Transports& transports,
               const DeviceTransport& on_device, std::shared_ptr<Membership> membership,
               EngineConfig config)
    : ProgressSource(config.spin),
      backend_(backend),
      config_(std::move(config)),
      group_{membership->rank(), membership->size(), backend.plugin().capabilities},
      device_only_(backend.Has(PLAIT_CAPABILITY_ON_DEVICE)),
      trace_directory_(Environment("PLAIT_TRACE_DIR")),
      membership_(std::move(membership)),
      transports_(transports),
      requests_(group_.rank),
      devices_(backend, on_device, group_, config_, membership_, requests_, transports_),
      scheduler_(group_, config_, requests_, transports_, devices_),
      failures_(group_, *membership_, requests_, transports_, devices_, scheduler_,
                std::bind_front(&Engine::DumpOnFailure, this)) {
  transports_.Connect(group_.rank, config_.hosts ? &*config_.hosts : nullptr);
}

std::string Engine::ErrorPrefix() const {
  return Cat("group ", Quote(config_.name), ", rank ", group_.rank, " of ", group_.size, ": ");
}

void Engine::PollBriefly(Transports::Load load) {
  const Requests::SameState& returned = requests_.in<State::kReturned>();
  for (int polls = PollsPerClockRead(); polls > 0 && returned.empty(); --polls) {
    if (transports_.Progress(load)) return;
  }
}

bool Engine::Advance(Time now) {
  LightLock lock(mutex_);
  if (closed()) return false;
  now_ = std::max(now_, now);
  bool changed = transports_.Progress(transports_.load());
  if (device_requested_.load(std::memory_order_relaxed)) OpenRequestedDevice();
  if (devices_.busy()) changed |= devices_.Progress(now_);
  changed |= scheduler_.Step();
  changed |= Collect();
  if (now_ >= requests_.deadlines.next()) [[unlikely]] {
    failures_.ExpireDeadlines(now_);
    changed |= Collect();
  }
  if (new_events_.load(std::memory_order_relaxed) || now_ >= failures_.review_at()) [[unlikely]] {
    Review(requests_.pending().front(), changed);
    changed |= Collect();
  }
  if (scheduler_.can_start()) {
    scheduler_.StartNext();
    Collect();
    changed = true;
  }
  if (callbacks_due()) [[unlikely]] {
    RunCallbacks();
    changed = true;
  }
  if (phase_ == Phase::kDraining && incomplete_ == 0) Release();
  lock.unlock();
  if (changed) sleepers.Wake();
  return changed;
}

std::optional<WaitSet> Engine::PrepareToSleep() {
  LightLock lock(mutex_);
  if (closed()) return WaitSet{kNever};
  if (new_events_ || device_requested_ || callbacks_due() || scheduler_.can_start() ||
      scheduler_.can_step()) {
    return std::nullopt;
  }
  WaitSet set{};
  const Transports::Armed armed = transports_.Arm(set.descriptors);
  if (armed == Transports::Armed::kHasWork) {
    // Arming may have consumed another sleeper's wake-up, so this thread must do the work.
    lock.unlock();
    Advance(Clock::now());
    return std::nullopt;
  }
  // An abort need not make a plugin's descriptor readable.
  const bool polls =
      armed == Transports::Armed::kMustPoll || !requests_.in<State::kFailing>().empty();
  const Time now = Clock::now();
  Clock::duration pause = polls ? kPollInterval : kMaxSleep;
  if (devices_.must_poll() || scheduler_.executor().must_poll()) {
    pause = std::clamp<Clock::duration>((now - devices_.last_activity) / kDevicePollDivisor,
                                        kMinDevicePollInterval, kPollInterval);
  }
  set.until = std::min({failures_.review_at(), requests_.deadlines.next(), now + pause});
  return set;
}

WaitSet Engine::IdleProgress(const Doorbell& bell) {
  const Time now = Clock::now();
  if (!mutex_.try_lock()) return {now + kIdleAfter};
  const LightLock lock(mutex_, std::adopt_lock);
  if (now - now_ < kIdleAfter) return {now + kIdleAfter};
  WaitSet set{kNever};
  if (closed()) return set;
  sleepers.Add(bell);
  // Whoever advances the pending requests polls the plugin anyway.
  if (incomplete_ != 0) return set;
  const Transports::Armed armed =
      transports_.Progress({}) ? Transports::Armed::kHasWork : transports_.Arm(set.descriptors);
  if (armed == Transports::Armed::kHasWork) set.until = now;
  if (armed == Transports::Armed::kMustPoll) set.until = now + kMaxSleep;
  return set;
}

// On the control mesh's thread, with the mesh's lock held.
void Engine::OnEvent(Event::Kind kind) {
  const bool opens_device = kind == Event::Kind::kOpenDeviceRequest;
  (opens_device ? device_requested_ : new_events_) = true;
  sleepers.Wake();
  watchdog_.Wake();
  // With tracing on, a rank that is stuck outside Plait, the likely culprit, must leave a dump too.
  if (trace_directory_ || opens_device) Background::Notify(*this, true);
}

void Engine::Review(Request* first, bool data_arriving) {
  const bool new_events = new_events_.exchange(false);
  now_ = Clock::now();
  failures_.Review(first, new_events, data_arriving, now_);
}

void Engine::OpenRequestedDevice() {
  device_requested_ = false;
  const std::string backend = membership_->Read([](const EventLog& log) {
    return std::ranges::find(log.events(), Event::Kind::kOpenDeviceRequest, &Event::kind)->reason;
  });
  try {
    devices_.Open(backend);
  } catch (...) {
    Warn(Cat(ErrorPrefix(), CurrentError().what()));
  }
}

}  // namespace plait::core
