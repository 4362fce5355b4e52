#include "core/device/lane.h"

#include <utility>

#include "core/abi/guard.h"
#include "core/device/on_device.h"
#include "core/operation/traits.h"

namespace plait::core {
namespace {

constexpr int kMostStepsAtOnce = 8;

}  // namespace

void Lane::Add(Work& work, bool tagged) {
  const bool independent = tagged && kKinds[work.task().kind].point_to_point();
  if (!tagged && !work.joins_previous && !first_fault_) work.ticket.emplace(work.device());
  (first_fault_ ? landing_ : independent ? independent_ : queue_).push_back(&work);
  if (first_fault_) work.Halt(*first_fault_);
}

bool Lane::Progress() {
  bool moved = false;
  try {
    if (open_.transport == nullptr && !first_fault_) {
      if (const std::optional<DeviceTransport> opened = opening_->Take()) {
        const std::lock_guard lock(opening_mutex_);
        open_ = *opened;
        if (aborted_) open_.plugin->abort(open_.transport);
      }
    }
    if (open_.transport != nullptr) moved = Drive();
  } catch (...) {
    const Error error = CurrentError();
    Break({error.status(), -1, error.what()});
    // Even a device that cannot be selected must give its tasks back.
    if (open_.transport != nullptr) {
      Flush();
      open_.plugin->progress(open_.transport);
    }
  }
  return Retire() || moved;
}

bool Lane::Drive() {
  const Device::Selection selection(*open_.device);
  bool moved = false;
  for (int steps = 0; steps < kMostStepsAtOnce; ++steps) {
    bool stepped = StepQueue();
    Flush();
    for (auto next = independent_.begin(); next != independent_.end();) {
      const auto work = next++;
      stepped |= Step(**work);
      if ((*work)->posted()) landing_.splice(landing_.end(), independent_, work);
    }
    Flush();
    if (fault_seen_) Break(*fault_seen_);
    stepped |= open_.plugin->progress(open_.transport) != 0;
    moved |= stepped;
    if (!stepped || (queue_.empty() && independent_.empty())) break;
  }
  return moved;
}

bool Lane::Step(Work& work) {
  if (fault_seen_ || work.awaits_check) return false;
  if (!work.started()) {
    if (&work.device() != open_.device) {
      Fail(PLAIT_ERROR_INVALID, "two plugins have the name ", open_.plugin->name, "; load one");
    }
    work.Start(*this, RunOnDevice);
  }
  const bool stepped = work.Step();
  if (work.fault()) fault_seen_ = work.fault()->Copy();
  if (stepped && work.posted()) owner_.OnWorkEnqueued(work);
  return stepped;
}

// A batch must be on its stream, or complete, before the next begins.
bool Lane::StepQueue() {
  if (queue_.empty()) return false;
  std::optional<Device::Ticket>& ticket = queue_.front()->ticket;
  if (ticket && !ticket->first()) return false;
  bool stepped = false;
  bool posted = true;
  auto end = queue_.begin();
  for (; end != queue_.end() && (end == queue_.begin() || (*end)->joins_previous); ++end) {
    stepped |= Step(**end);
    posted &= (*end)->posted();
  }
  if (!posted) return stepped;
  ticket.reset();
  landing_.splice(landing_.end(), queue_, queue_.begin(), end);
  return stepped;
}

void Lane::Flush() {
  if (outgoing_.empty()) return;
  open_.plugin->post(open_.transport, outgoing_.data(), outgoing_.size());
  outgoing_.clear();
}

bool Lane::Retire() {
  const bool in_order =
      !first_fault_ &&
      (open_.plugin == nullptr || (open_.plugin->capabilities & PLAIT_CAPABILITY_TAGGED) == 0);
  const size_t before = landing_.size();
  for (auto next = landing_.begin(); next != landing_.end();) {
    Work& work = **next;
    const bool over = work.Over();
    if (work.fault()) Break(*work.fault());
    if (!over && in_order) break;
    next = over ? landing_.erase(next) : std::next(next);
    if (!over) continue;
    // The rest are only what the abort made of them.
    if (work.fault()) work.fault() = first_fault_->Copy();
    owner_.OnWorkOver(work);
  }
  return landing_.size() != before;
}

void Lane::Break(const Fault& fault) {
  if (first_fault_) return;
  first_fault_ = fault.Copy();
  Abort();
  landing_.splice(landing_.end(), queue_);
  landing_.splice(landing_.end(), independent_);
  for (Work* work : landing_) {
    work->Halt(fault);
    work->ticket.reset();
  }
}

void Lane::Abort() {
  const std::lock_guard lock(opening_mutex_);
  aborted_ = true;
  if (open_.transport != nullptr) open_.plugin->abort(open_.transport);
}

void DeviceTransport::Close() {
  if (transport == nullptr) return;
  std::optional<Device::Selection> selection;
  Guard([&] { selection.emplace(*device); });
  plugin->close(std::exchange(transport, nullptr));
}

}  // namespace plait::core
