#include "plugins/ucx/transport.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "plugins/boundary/host.h"
#include "plugins/ucx/devices.h"
#include "plugins/ucx/resources.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// Workers that hold no task are polled this rarely.
constexpr int kPollsPerRound = 64;
// A look in the mailbox is a system call, so it is rarer still unless a link is connecting.
constexpr auto kMailInterval = 100us;
// Closing waits for completed sends to arrive, until none of them has left this host for so long.
constexpr auto kFlushPatience = 900ms;
// Counting what has yet to leave is slow, and most flushes are over sooner than this.
constexpr auto kQuickFlush = 100ms;
// UCX cannot sleep while it waits for room in a peer's queue, so the plugin sets an alarm.
constexpr std::chrono::microseconds kShortestPause = 25us;
constexpr std::chrono::microseconds kLongestPause = 8ms;

// The memory that one sender's early messages may take. Half of it holds the largest eager message.
uint64_t WindowFor(int size) {
  return std::clamp<uint64_t>((32 << 20) / size, 2 * CreditFor(kTcpPacketBytes), 2 << 20);
}

}  // namespace

Transport::Transport(const plait_setup& setup)
    : station_{.rank = setup.rank,
               .token = RandomWord(),
               .window = WindowFor(setup.size),
               .epoll = File(epoll_create1(EPOLL_CLOEXEC), "an epoll set"),
               .on_packet = [this](std::span<const std::byte> packet) { OnPacket(packet); }},
      contacts_(setup.size),
      links_(setup.size) {
  station_.active.reserve(setup.size);
  epoll_event readable{.events = EPOLLIN};
  if (epoll_ctl(station_.epoll.get(), EPOLL_CTL_ADD, timer_.descriptor(), &readable) != 0) {
    FailWithErrno("cannot watch a timer");
  }
  try {
    Open(setup);
  } catch (...) {
    Disconnect(PLAIT_ERROR_ABORTED, "closed");
    throw;
  }
}

Transport::~Transport() {
  if (status_ == PLAIT_OK && !aborted_) OrShut([&] { Flush(); });
  Shut(PLAIT_ERROR_ABORTED, "closed");
}

template <typename Step>
void Transport::OrShut(Step step) {
  try {
    step();
  } catch (const Error& error) {
    Shut(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    Shut(PLAIT_ERROR_LIMIT, kNoMappings);
  }
}

void Transport::Sleep(std::chrono::milliseconds most) {
  pollfd armed{Arm(), POLLIN, 0};
  if (armed.fd >= 0) poll(&armed, 1, static_cast<int>(most.count()));
}

void Transport::Flush() {
  const Hush hush;
  std::vector<std::unique_ptr<void, decltype(lib.ucp_request_free)>> flushes;
  for (const std::unique_ptr<Link>& link : links_) {
    if (void* request = link ? link->Flush() : nullptr) {
      flushes.emplace_back(request, lib.ucp_request_free);
    }
  }
  Clock::time_point count_at = Clock::now() + kQuickFlush;
  uint64_t unsent = UINT64_MAX;
  while (!flushes.empty()) {
    if (Clock::now() >= count_at) {
      const uint64_t before = std::exchange(unsent, UnsentBytes());
      if (unsent >= before) return;
      count_at = Clock::now() + kFlushPatience;
    }
    polls_until_all_ = 0;
    if (lib.ucp_request_check_status(flushes.back().get()) != UCS_INPROGRESS) {
      flushes.pop_back();
    } else if (!Poll()) {
      Sleep(1ms);
    }
  }
}

Link& Transport::LinkTo(int peer) {
  if (!links_[peer]) [[unlikely]] {
    near_links_.reserve(near_links_.size() + 1);
    links_[peer] = std::make_unique<Link>(station_, peer, contacts_[peer]);
    if (links_[peer]->connection().near()) near_links_.push_back(links_[peer].get());
  }
  return *links_[peer];
}

void Transport::Post(const plait_task& task) {
  if (aborted_.load(std::memory_order_relaxed)) Shut(PLAIT_ERROR_ABORTED, "aborted");
  bool taken = false;
  OrShut([&] {
    if (status_ != PLAIT_OK) return;
    Transfer& transfer = *new (task.scratch) Transfer(task);
    if (task.kind == PLAIT_RECV) {
      // The next poll answers an offer, so that many answers can share a packet.
      Receive(transfer);
      taken = true;
      return;
    }
    Link& link = LinkTo(task.peer);
    link.Send(transfer);
    taken = true;
    const Hush hush;
    link.Serve(true);
    // This spares the next poll a look at it.
    if (station_.active.back() == &link && !link.StaysActive()) station_.active.pop_back();
  });
  if (!taken) CompleteWithFailure(task, status_, -1, why_.c_str());
}

void Transport::Receive(Transfer& receive) {
  const int peer = receive.task->peer;
  Link* const link = peer != PLAIT_ANY_SOURCE ? &LinkTo(peer) : nullptr;
  if (const std::optional<EarlyMessage> message = station_.matcher.Post(receive)) {
    links_[message->source]->Receive(receive, message->record, as_bytes(std::span(message->data)));
  } else if (link != nullptr) {
    link->AwaitMessage();
  }
}

void Transport::OnPacket(std::span<const std::byte> packet) {
  PacketHeader header{};
  std::memcpy(&header, packet.data(), sizeof(header));
  if (header.token != station_.token || header.source >= links_.size()) return;
  LinkTo(static_cast<int>(header.source)).OnRecords(packet.subspan(sizeof(header)));
}

bool Transport::Progress() {
  if (status_ != PLAIT_OK) return false;
  if (aborted_.load(std::memory_order_relaxed)) {
    Shut(PLAIT_ERROR_ABORTED, "aborted");
    return true;
  }
  bool moved = true;
  OrShut([&] { moved = Poll(); });
  if (moved) fruitless_armings_ = 0;
  return moved;
}

bool Transport::Poll() {
  const Hush hush;
  const bool round = --polls_until_all_ < 0;
  const bool all = round || station_.matcher.awaits_any_source();
  if (round) polls_until_all_ = kPollsPerRound;
  bool moved = false;
  bool introducing = false;
  size_t far_tasks = station_.tasks;
  for (size_t i = 0; i < near_links_.size(); ++i) {
    Link& link = *near_links_[i];
    introducing |= link.connection().introducing();
    if (link.connection().own_worker() == nullptr) continue;
    far_tasks -= std::min(far_tasks, link.tasks());
    if (all || link.tasks() != 0 || link.active()) moved |= link.Poll();
  }
  if (station_.main && (all || far_tasks != 0)) moved |= station_.main->Progress();
  if (station_.mailbox && (introducing || (round && Clock::now() >= mail_due_))) {
    moved |= ReadMailbox();
  }
  if (!station_.active.empty()) moved |= ServeLinks(moved);
  hush.CheckShortage();
  if (const auto failure = round && listener_ ? listener_->Failure() : std::nullopt) {
    // No task here need be waiting, and the peer only sees that it is refused.
    const std::string message = "UCX cannot accept a connection: " + *failure;
    host->log(PLAIT_LOG_WARNING, message.c_str());
    throw Error(PLAIT_ERROR_LIMIT, message);
  }
  return moved;
}

bool Transport::ServeLinks(bool reading) {
  bool moved = false;
  std::vector<Link*>& active = station_.active;
  // Serving one link can activate another.
  for (size_t i = 0; i < active.size(); ++i) moved |= active[i]->Serve(reading);
  std::erase_if(active, [](Link* link) { return !link->StaysActive(); });
  return moved;
}

bool Transport::ReadMailbox() {
  mail_due_ = Clock::now() + kMailInterval;
  station_.mailbox->Resend();
  bool any = false;
  while (std::optional<Mailbox::Letter> letter = station_.mailbox->Receive()) {
    any = true;
    if (letter->sender >= links_.size()) continue;
    LinkTo(static_cast<int>(letter->sender)).OnLetter(std::move(letter->text));
  }
  return any;
}

int Transport::Arm() {
  polls_until_all_ = 0;
  mail_due_ = {};
  if (status_ != PLAIT_OK) return station_.epoll.get();
  if (aborted_ || std::ranges::any_of(station_.active, &Link::can_move)) return -1;
  bool busy = station_.main && lib.ucp_worker_arm(station_.main->get()) != UCS_OK;
  for (const Link* link : near_links_) {
    const Worker* const own = link->connection().own_worker();
    busy |= own != nullptr && lib.ucp_worker_arm(own->get()) != UCS_OK;
  }
  const bool review = (station_.mailbox && station_.mailbox->owes()) ||
                      std::ranges::any_of(station_.active, &Link::has_deadline);
  std::chrono::microseconds pause = review ? kLongestPause : 0us;
  if (busy) {
    fruitless_armings_ = std::min(fruitless_armings_ + 1, 16);
    if (fruitless_armings_ == 1) return -1;
    pause = std::min(kShortestPause * (1 << (fruitless_armings_ - 2)), kLongestPause);
  }
  if (std::exchange(timer_set_, pause != 0us) || timer_set_ || Listener::AnyFailed()) {
    timer_.Set(pause);
  }
  // Last, so that it cannot undo the alarm that a listener's failure sets.
  if (listener_ && listener_->NeedsLook()) timer_.Set(kLongestPause);
  return station_.epoll.get();
}

void Transport::Cancel(const plait_task& task) {
  Transfer& transfer = Transfer::Of(task);
  if (transfer.started) return;
  if (task.kind == PLAIT_RECV) station_.matcher.Cancel(transfer);
  if (task.peer != PLAIT_ANY_SOURCE) return links_[task.peer]->Cancel(transfer);
  CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, "cancelled");
}

void Transport::FailPeer(int peer) {
  if (status_ != PLAIT_OK) return;
  const Hush hush;
  LinkTo(peer).Sever(PLAIT_ERROR_ABORTED, "aborted");
  station_.matcher.DropMessages(peer);
}

void Transport::Shut(plait_status status, const char* why) {
  if (status_ != PLAIT_OK) return;
  status_ = status;
  why_ = why;
  Disconnect(status, why_);
  station_.mailbox.reset();
  timer_.Set({});
}

void Transport::Disconnect(plait_status status, const std::string& why) {
  const Hush hush;
  Queue<Transfer> unmatched;
  station_.matcher.TakeAllReceives(unmatched);
  while (!unmatched.empty()) {
    Transfer& receive = unmatched.front();
    receive.Unlink();
    CompleteWithFailure(*receive.task, status, receive.task->peer, why.c_str());
  }
  for (const std::unique_ptr<Link>& link : links_) {
    if (!link) continue;
    link->Sever(status, why);
    link->Disown();
  }
  listener_.reset();
  station_.main.reset();
  station_.active.clear();
  station_.tasks = 0;
  near_links_.clear();
  for (std::unique_ptr<Link>& link : links_) {
    if (link) std::exchange(link, nullptr)->FailDisowned();
  }
}

}  // namespace plait::ucx
