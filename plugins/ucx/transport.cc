#include "plugins/ucx/transport.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>

#include "plugins/ucx/contexts.h"
#include "plugins/ucx/devices.h"

namespace plait::ucx {
namespace {

using namespace std::chrono_literals;
using namespace plait::plugin;

// Workers that hold no task are polled this rarely.
constexpr int kPollsPerRound = 64;
// A look in the mailbox is a system call, so it is rarer still unless a link is connecting.
constexpr auto kMailInterval = 100us;
// How long closing waits for completed sends to leave this host.
constexpr auto kFlushPatience = 1s;
// UCX cannot sleep while it waits for room in a peer's queue, so the plugin sets an alarm.
constexpr std::chrono::microseconds kShortestPause = 25us;
constexpr std::chrono::microseconds kLongestPause = 8ms;

}  // namespace

Transport::Transport(const plait_setup& setup)
    : station_{setup.rank, File(epoll_create1(EPOLL_CLOEXEC), "an epoll set")}, links_(setup.size) {
  epoll_event readable{.events = EPOLLIN};
  if (epoll_ctl(station_.epoll.get(), EPOLL_CTL_ADD, timer_.descriptor(), &readable) != 0) {
    FailWithErrno("cannot watch a timer");
  }
  const std::string own = NearContext() != nullptr ? Neighborhood() : "";
  const bool shares = setup.option_number(&setup, "share_worker") != 0 || !FabricPorts().empty();
  for (const std::string& theirs : Allgather(setup, (shares ? "y" : "n") + own)) {
    const Route far = shares && theirs[0] == 'y' ? Route::kShared : Route::kTcp;
    routes_.push_back(!own.empty() && theirs.substr(1) == own ? Route::kNear : far);
  }
  const bool all_near = std::ranges::count(routes_, Route::kNear) == setup.size;
  station_.context = all_near ? NearContext() : FarContext(setup.address);
  station_.main = std::make_unique<Worker>(station_.context, station_.epoll);
  if (std::ranges::count(routes_, Route::kNear) > 1) {
    station_.mailbox.emplace(setup.rank, station_.epoll);
  }
  addresses_ = Allgather(setup, station_.main->address());
  const std::vector<std::string> mailboxes =
      Allgather(setup, station_.mailbox ? station_.mailbox->address() : "");
  for (int peer = 0; peer < setup.size; ++peer) {
    if (routes_[peer] == Route::kNear) addresses_[peer] = mailboxes[peer];
  }
}

Transport::~Transport() {
  if (status_ == PLAIT_OK && !aborted_) Flush();
  Shut(PLAIT_ERROR_ABORTED, "closed");
}

void Transport::Flush() {
  std::vector<void*> flushes;
  for (const Link* link : used_) {
    if (void* request = link->Flush()) flushes.push_back(request);
  }
  const auto pending = [](void* request) {
    return lib.ucp_request_check_status(request) == UCS_INPROGRESS;
  };
  const Clock::time_point deadline = Clock::now() + kFlushPatience;
  while (std::ranges::any_of(flushes, pending) && Clock::now() < deadline) {
    polls_until_all_ = 0;
    if (PollWorkers()) continue;
    if (pollfd armed{Arm(), POLLIN, 0}; armed.fd >= 0) poll(&armed, 1, 1);
  }
  for (void* request : flushes) lib.ucp_request_free(request);
}

Link& Transport::LinkTo(int peer) {
  if (!links_[peer]) [[unlikely]] {
    used_.reserve(used_.size() + 1);
    links_[peer] =
        std::make_unique<Link>(station_, peer, std::move(addresses_[peer]), routes_[peer]);
    used_.push_back(links_[peer].get());
  }
  return *links_[peer];
}

void Transport::Post(const plait_task& task) {
  if (status_ != PLAIT_OK) return CompleteWithFailure(task, status_, -1, why_.c_str());
  if (task.kind == PLAIT_SEND) return LinkTo(task.peer).Send(task);
  if (task.peer != PLAIT_ANY_SOURCE && !unplaced_.contains(Tag::Of(task))) {
    return LinkTo(task.peer).Receive(task);
  }
  unplaced_[Tag::Of(task)].push_back(&task);
  placing_due_ = true;
}

bool Transport::Progress() {
  if (status_ != PLAIT_OK) return false;
  if (aborted_.load(std::memory_order_relaxed)) {
    Shut(PLAIT_ERROR_ABORTED, "aborted");
    return true;
  }
  bool moved = PollWorkers();
  if (std::exchange(placing_due_, false) || moved) moved |= PlaceReceives();
  if (moved) fruitless_armings_ = 0;
  return moved;
}

bool Transport::PollWorkers() {
  const bool round = --polls_until_all_ < 0;
  const bool all = round || !unplaced_.empty();
  if (round) polls_until_all_ = kPollsPerRound;
  bool moved = false;
  bool main_busy = false;
  bool review = false;
  for (Link* link : used_) {
    const Worker* own = link->own_worker();
    if (own != nullptr && (all || link->busy() || link->connecting())) {
      moved |= link->PollOwnWorker();
    }
    main_busy |= link->connecting() || (own == nullptr && link->busy());
    review |= link->needs_review();
  }
  if (((all || main_busy) && station_.main->Progress()) || std::exchange(station_.stirred, false)) {
    moved = true;
    ReadIntroductions();
  }
  if (main_busy || (round && Clock::now() >= mail_due_)) moved |= ReadMailbox();
  for (size_t i = 0; (main_busy || moved) && i < used_.size(); ++i) {
    moved |= used_[i]->ContinueConnecting();
  }
  if (review) [[unlikely]] {
    const Clock::time_point now = Clock::now();
    if (!std::ranges::all_of(used_, [&](Link* link) { return link->Review(now); })) {
      Shut(PLAIT_ERROR_SYSTEM,
           "UCX kept a lost rank's buffers, so all its connections were closed");
    }
  }
  return moved;
}

bool Transport::ReadMailbox() {
  if (!station_.mailbox) return false;
  mail_due_ = Clock::now() + kMailInterval;
  station_.mailbox->Resend();
  bool any = false;
  while (std::optional<Mailbox::Letter> letter = station_.mailbox->Receive()) {
    any = true;
    if (letter->sender >= links_.size()) continue;
    LinkTo(static_cast<int>(letter->sender)).OnIntroduction(std::move(letter->text));
  }
  return any;
}

void Transport::ReadIntroductions() {
  ucp_worker_h worker = station_.main->get();
  ucp_tag_recv_info_t info{};
  while (ucp_tag_message_h message =
             lib.ucp_tag_probe_nb(worker, Tag::kIntroduction, Tag::kIntroduction, 1, &info)) {
    // It is one fragment, so the receive is over when this returns.
    std::string address(info.length, '\0');
    void* const request =
        lib.ucp_tag_msg_recv_nbx(worker, address.data(), address.size(), message, &kPlain);
    if (UCS_PTR_IS_PTR(request)) lib.ucp_request_free(request);
    const size_t peer = Tag::Source(info.sender_tag);
    if (peer < links_.size()) LinkTo(static_cast<int>(peer)).OnIntroduction(std::move(address));
  }
}

bool Transport::PlaceReceives() {
  bool placed = false;
  for (auto entry = unplaced_.begin(); entry != unplaced_.end();) {
    std::deque<const plait_task*>& line = entry->second;
    for (; !line.empty(); line.pop_front(), placed = true) {
      const plait_task& task = *line.front();
      if (task.peer != PLAIT_ANY_SOURCE) {
        LinkTo(task.peer).Receive(task);
      } else if (!PlaceFromAny(task)) {
        break;
      }
    }
    entry = line.empty() ? unplaced_.erase(entry) : std::next(entry);
  }
  return placed;
}

// Workers take turns, so that no peer can starve another.
bool Transport::PlaceFromAny(const plait_task& task) {
  for (size_t tries = 0; tries <= used_.size(); ++tries) {
    const size_t turn = first_to_probe_++ % (used_.size() + 1);
    const Worker* worker = turn < used_.size() ? used_[turn]->own_worker() : station_.main.get();
    ucp_tag_recv_info_t info{};
    while (worker != nullptr && lib.ucp_tag_probe_nb(worker->get(), Tag::Of(task),
                                                     ~Tag::kSourceBits, 0, &info) != nullptr) {
      const size_t source = Tag::Source(info.sender_tag);
      if (source < links_.size() && !LinkTo(static_cast<int>(source)).severed()) {
        links_[source]->Receive(task);
        return true;
      }
      worker->Discard(info.sender_tag, Tag::kSourceBits);
    }
  }
  return false;
}

int Transport::Arm() {
  polls_until_all_ = 0;
  mail_due_ = {};
  if (status_ != PLAIT_OK) return station_.epoll.get();
  if (aborted_ || placing_due_ || station_.stirred) return -1;
  bool busy = lib.ucp_worker_arm(station_.main->get()) != UCS_OK;
  bool review = station_.mailbox && station_.mailbox->owes();
  for (const Link* link : used_) {
    if (const Worker* own = link->own_worker()) busy |= lib.ucp_worker_arm(own->get()) != UCS_OK;
    review |= link->needs_review();
  }
  std::chrono::microseconds pause = review ? kLongestPause : 0us;
  if (busy) {
    fruitless_armings_ = std::min(fruitless_armings_ + 1, 16);
    if (fruitless_armings_ == 1) return -1;
    pause = std::min(kShortestPause * (1 << (fruitless_armings_ - 2)), kLongestPause);
  }
  if (std::exchange(timer_set_, pause != 0us) || timer_set_) timer_.Set(pause);
  return station_.epoll.get();
}

void Transport::Cancel(const plait_task& task) {
  const auto line = unplaced_.find(Tag::Of(task));
  if (line != unplaced_.end() && std::erase(line->second, &task) != 0) {
    placing_due_ = true;
    CompleteWithFailure(task, PLAIT_ERROR_ABORTED, task.peer, "cancelled");
  } else if (task.peer != PLAIT_ANY_SOURCE) {
    LinkTo(task.peer).Cancel(task);
  }
}

void Transport::FailPeer(int peer) {
  if (status_ != PLAIT_OK) return;
  LinkTo(peer).Sever(PLAIT_ERROR_ABORTED, "aborted");
  for (auto& [tag, line] : unplaced_) {
    std::erase_if(line, [&](const plait_task* task) {
      if (task->peer != peer) return false;
      CompleteWithFailure(*task, PLAIT_ERROR_ABORTED, peer, "aborted");
      return true;
    });
  }
}

void Transport::Shut(plait_status status, const char* why) {
  if (status_ != PLAIT_OK) return;
  status_ = status;
  why_ = why;
  timer_.Set({});
  for (const auto& [tag, line] : std::exchange(unplaced_, {})) {
    for (const plait_task* task : line) CompleteWithFailure(*task, status, -1, why);
  }
  for (Link* link : used_) link->Sever(status, why_);
  station_.mailbox.reset();
  station_.main->FinishCuts();
  for (Link* link : used_) link->CutIntroducer();
  for (Link* link : used_) link->Disown();
  station_.main.reset();
  for (Link* link : used_) link->FailRemaining();
}

}  // namespace plait::ucx
