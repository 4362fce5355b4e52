#include "plugins/ucx/transport.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "plugins/boundary/host.h"
#include "plugins/ucx/resources.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// Workers that hold no task are polled once in this many calls.
constexpr int kPollsPerRound = 64;
// Reading the mailbox is a system call, so it is rarer still unless a link is connecting.
constexpr auto kMailInterval = 100us;
// UCX cannot sleep while it waits for room in a peer's queue, so the plugin sets an alarm.
constexpr std::chrono::microseconds kShortestPause = 25us;
constexpr std::chrono::microseconds kLongestPause = 8ms;

// The memory that one sender's unexpected messages may take. Half of it holds a packet.
uint64_t WindowFor(int size) {
  const int senders = std::max(size - 1, 1);
  return std::clamp<uint64_t>((32 << 20) / senders, 2 * CreditFor(kTcpPacketBytes), 16 << 20);
}

}  // namespace

Transport::Transport(const plait_setup& setup)
    : shared_{.rank = setup.rank,
              .token = RandomWord(),
              .window = WindowFor(setup.size),
              .epoll = File(epoll_create1(EPOLL_CLOEXEC), "an epoll set"),
              .on_packet = [this](std::span<const std::byte> packet) { OnPacket(packet); }},
      contacts_(setup.size),
      links_(setup.size) {
  shared_.active.reserve(setup.size);
  epoll_event readable{.events = EPOLLIN};
  CheckErrno(epoll_ctl(shared_.epoll.get(), EPOLL_CTL_ADD, timer_.descriptor(), &readable),
             "cannot watch a timer");
  try {
    Open(setup);
  } catch (...) {
    Disconnect(PLAIT_ERROR_ABORTED, "closed");
    throw;
  }
}

Transport::~Transport() {
  if (status_ == PLAIT_OK && !aborted_) RunOrFail([&] { Flush(); });
  FailAll(PLAIT_ERROR_ABORTED, "closed");
}

template <typename Step>
void Transport::RunOrFail(Step step) {
  try {
    step();
  } catch (const Error& error) {
    FailAll(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    FailAll(PLAIT_ERROR_LIMIT, kNoMappings);
  }
}

void Transport::Sleep(std::chrono::milliseconds most) {
  pollfd armed{Arm(), POLLIN, 0};
  if (armed.fd >= 0) poll(&armed, 1, static_cast<int>(most.count()));
}

Link& Transport::LinkTo(int peer) {
  if (!links_[peer]) [[unlikely]] {
    local_links_.reserve(local_links_.size() + 1);
    links_[peer] = std::make_unique<Link>(shared_, peer, contacts_[peer]);
    if (links_[peer]->connection().local()) local_links_.push_back(links_[peer].get());
  }
  return *links_[peer];
}

void Transport::Post(const plait_task& task) {
  if (aborted_.load(std::memory_order_relaxed)) FailAll(PLAIT_ERROR_ABORTED, "aborted");
  bool taken = false;
  RunOrFail([&] {
    if (status_ != PLAIT_OK) return;
    P2pOp& op = *new (task.scratch) P2pOp(task);
    if (task.kind == PLAIT_RECV) {
      // The next poll answers an offer, so that many answers can share a packet.
      Receive(op);
      taken = true;
      return;
    }
    LinkTo(task.peer).Send(op);
    taken = posted_sends_ = true;
  });
  if (!taken) CompleteWithFailure(task, status_, -1, why_.c_str());
}

void Transport::EndPost() {
  if (!std::exchange(posted_sends_, false)) return;
  RunOrFail([&] {
    const LogCapture capture;
    ServeLinks(true);
  });
}

void Transport::Receive(P2pOp& receive) {
  const int peer = receive.task->peer;
  Link* const link = peer != PLAIT_ANY_SOURCE ? &LinkTo(peer) : nullptr;
  if (Matcher::Message* found = shared_.matcher.FindMessage(KeyOf(*receive.task))) {
    const auto message = shared_.matcher.RemoveMessage(*found);
    return links_[message->source()]->Receive(receive, message->header, message->payload());
  }
  shared_.matcher.AddReceive(receive, KeyOf(*receive.task));
  if (link != nullptr) return link->AwaitMessage();
  ++shared_.any_source_receives;
}

void Transport::OnPacket(std::span<const std::byte> packet) {
  PacketHeader header{};
  std::memcpy(&header, packet.data(), sizeof(header));
  if (header.token != shared_.token || header.source >= links_.size()) return;
  LinkTo(static_cast<int>(header.source)).OnRecords(packet.subspan(sizeof(header)));
}

bool Transport::Progress() {
  if (status_ != PLAIT_OK) return false;
  if (aborted_.load(std::memory_order_relaxed)) {
    FailAll(PLAIT_ERROR_ABORTED, "aborted");
    return true;
  }
  bool moved = true;
  RunOrFail([&] { moved = Poll(); });
  if (moved) failed_arms_ = 0;
  return moved;
}

bool Transport::Poll() {
  const LogCapture capture;
  const bool round = --polls_until_all_ < 0;
  const bool all = round || shared_.any_source_receives != 0;
  if (round) polls_until_all_ = kPollsPerRound;
  bool moved = false;
  bool introducing = false;
  size_t remote_tasks = shared_.tasks;
  for (size_t i = 0; i < local_links_.size(); ++i) {
    Link& link = *local_links_[i];
    introducing |= link.connection().introducing();
    if (link.connection().own_worker() == nullptr) continue;
    remote_tasks -= std::min(remote_tasks, link.tasks());
    if (all || link.tasks() != 0 || link.active()) moved |= link.Poll();
  }
  if (shared_.main && (all || remote_tasks != 0)) moved |= shared_.main->Progress();
  if (shared_.mailbox && (introducing || (round && Clock::now() >= mail_due_))) {
    moved |= ReadMailbox();
  }
  if (!shared_.active.empty()) moved |= ServeLinks(moved);
  capture.CheckShortage();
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
  std::vector<Link*>& active = shared_.active;
  // Serving one link can activate another.
  for (size_t i = 0; i < active.size(); ++i) moved |= active[i]->Serve(reading);
  std::erase_if(active, [](Link* link) { return !link->StaysActive(); });
  return moved;
}

bool Transport::ReadMailbox() {
  mail_due_ = Clock::now() + kMailInterval;
  shared_.mailbox->Resend();
  bool any = false;
  while (std::optional<Mailbox::Introduction> introduction = shared_.mailbox->Receive()) {
    any = true;
    if (introduction->sender >= links_.size()) continue;
    LinkTo(static_cast<int>(introduction->sender)).OnIntroduction(std::move(introduction->text));
  }
  return any;
}

int Transport::Arm() {
  polls_until_all_ = 0;
  mail_due_ = {};
  if (status_ != PLAIT_OK) return shared_.epoll.get();
  if (aborted_ || std::ranges::any_of(shared_.active, &Link::can_move)) return -1;
  bool busy = shared_.main && lib.ucp_worker_arm(shared_.main->get()) != UCS_OK;
  for (const Link* link : local_links_) {
    const Worker* const own = link->connection().own_worker();
    busy |= own != nullptr && lib.ucp_worker_arm(own->get()) != UCS_OK;
  }
  const bool needs_timer = (shared_.mailbox && shared_.mailbox->owes()) ||
                           std::ranges::any_of(shared_.active, &Link::has_deadline);
  std::chrono::microseconds pause = needs_timer ? kLongestPause : 0us;
  if (busy) {
    failed_arms_ = std::min(failed_arms_ + 1, 16);
    if (failed_arms_ == 1) return -1;
    pause = std::min(kShortestPause * (1 << (failed_arms_ - 2)), kLongestPause);
  }
  if (std::exchange(timer_set_, pause != 0us) || timer_set_ || Listener::AnyFailed()) {
    timer_.Set(pause);
  }
  // Last, so that it cannot undo the alarm that a listener's failure sets.
  if (listener_ && listener_->NeedsPolling()) timer_.Set(kLongestPause);
  return shared_.epoll.get();
}

void Transport::Cancel(const plait_task& task) {
  P2pOp& op = P2pOp::Of(task);
  if (op.started) return;
  if (task.kind == PLAIT_RECV) shared_.matcher.RemoveReceive(op);
  if (task.peer != PLAIT_ANY_SOURCE) return links_[task.peer]->Cancel(op);
  --shared_.any_source_receives;
  CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, "cancelled");
}

void Transport::FailPeer(int peer) {
  if (status_ != PLAIT_OK) return;
  const LogCapture capture;
  LinkTo(peer).Abort(PLAIT_ERROR_ABORTED, "aborted");
  shared_.matcher.DropMessages([&](const Matcher::Message& each) { return each.source() == peer; });
}

void Transport::FailAll(plait_status status, const char* why) {
  if (status_ != PLAIT_OK) return;
  status_ = status;
  why_ = why;
  Disconnect(status, why_);
  shared_.mailbox.reset();
  timer_.Set({});
}

void Transport::Disconnect(plait_status status, const std::string& why) {
  const LogCapture capture;
  shared_.matcher.TakeReceives(Matcher::kEverySource, [&](const P2pOp& receive) {
    CompleteWithFailure(*receive.task, status, receive.task->peer, why.c_str());
  });
  shared_.any_source_receives = 0;
  for (const std::unique_ptr<Link>& link : links_) {
    if (!link) continue;
    link->Abort(status, why);
    link->DetachZeroCopies();
  }
  listener_.reset();
  shared_.main.reset();
  shared_.active.clear();
  shared_.tasks = 0;
  local_links_.clear();
  for (std::unique_ptr<Link>& link : links_) {
    if (link) std::exchange(link, nullptr)->FailDetached();
  }
}

}  // namespace plait::ucx
