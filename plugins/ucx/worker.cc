#include "plugins/ucx/worker.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "plait/mutex.hpp"
#include "plugins/ucx/resources.h"

namespace plait::ucx {
namespace {

// Bounds a loop of progress. Closing an endpoint by force takes only a few.
constexpr int kMaxPolls = 1000;

// What the workers of a process share. It outlasts groups that are closed at exit.
struct Workers {
  Mutex mutex;
  int count PLAIT_GUARDED_BY(mutex) = 0;  // UCX's thread runs while there is one.
  // UCX opens sockets while it destroys a worker, and ends the process if it cannot. These spare
  // descriptors are closed to make room for that, even if other threads take a few.
  std::array<plugin::File, 8> reserve PLAIT_GUARDED_BY(mutex);

  void Restock() PLAIT_REQUIRES(mutex) {
    for (plugin::File& file : reserve) {
      if (count != 0 && !file) file = plugin::File(eventfd(0, EFD_CLOEXEC));
    }
  }
};

Workers& AllWorkers() {
  static auto* const workers = new Workers;
  return *workers;
}

ucp_datatype_t MakeDatatype(ucp_generic_dt_ops_t operations) {
  operations.start_pack = [](void*, const void* self, size_t) { return const_cast<void*>(self); };
  operations.start_unpack = [](void*, void* self, size_t) { return self; };
  operations.finish = [](void*) {};
  ucp_datatype_t type = 0;
  Check(lib.ucp_dt_create_generic(&operations, nullptr, &type), "make a datatype");
  return type;
}

size_t Pack(void* self, size_t offset, void* to, size_t room) {
  const Packet& packet = *static_cast<const Packet*>(self);
  const size_t count = std::min(room, packet.bytes() - offset);
  const size_t of_head = std::min(count, packet.head_bytes - std::min(offset, packet.head_bytes));
  if (of_head != 0) std::memcpy(to, &packet.head[offset], of_head);
  if (count != of_head) {
    std::memcpy(static_cast<std::byte*>(to) + of_head,
                &packet.tail[offset + of_head - packet.head_bytes], count - of_head);
  }
  return count;
}

ucp_datatype_t PacketType() {
  static const ucp_datatype_t type = MakeDatatype(
      {.packed_size = [](void* self) { return static_cast<const Packet*>(self)->bytes(); },
       .pack = Pack});
  return type;
}

bool IsWholePacket(std::span<const std::byte> data) {
  PacketHeader header{};
  if (data.size() < sizeof(header)) return false;
  std::memcpy(&header, data.data(), sizeof(header));
  return header.bytes == data.size();
}

}  // namespace

Worker::Worker(ucp_context_h context, const plugin::File& epoll, const Handler& handler)
    : handler_(handler), epoll_(epoll.get()) {
  const LogCapture capture;
  {
    Workers& all = AllWorkers();
    const MutexLock lock(all.mutex);
    if (all.count == 0) RequireThread();
    descriptors_ = RequireRoom();
    const ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    Check(lib.ucp_worker_create(context, &params, &handle_), "make a worker");
    ++all.count;
    all.Restock();
  }
  try {
    Start();
  } catch (...) {
    Stop();
    throw;
  }
}

void Worker::Start() {
  ucp_worker_attr_t granted{.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
  Check(lib.ucp_worker_query(handle_, &granted), "describe a worker");
  if (granted.thread_mode == UCS_THREAD_MODE_SINGLE) {
    throw Error(PLAIT_ERROR_UNAVAILABLE,
                "this UCX binds a worker to one thread; use another build");
  }
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  Check(lib.ucp_worker_get_address(handle_, &address, &bytes), "name a worker");
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  lib.ucp_worker_release_address(handle_, address);
  Check(lib.ucp_worker_get_efd(handle_, &events_), "give a descriptor to sleep on");
  epoll_event readable{.events = EPOLLIN};
  plugin::CheckErrno(epoll_ctl(epoll_, EPOLL_CTL_ADD, events_, &readable),
                     "cannot watch a UCX worker");
  PacketType();
  PostInboxes();
}

void Worker::Stop() {
  const LogCapture capture;
  stopping_ = true;
  FinishForceCloses();
  if (open_inbox_ != nullptr) lib.ucp_request_cancel(handle_, open_inbox_->request);
  for (const Inbox& inbox : inboxes_) lib.ucp_request_free(inbox.request);
  epoll_ctl(epoll_, EPOLL_CTL_DEL, events_, nullptr);
  Workers& all = AllWorkers();
  const MutexLock lock(all.mutex);
  all.reserve = {};
  lib.ucp_worker_destroy(handle_);
  --all.count;
  all.Restock();
}

bool Worker::Progress() {
  const bool moved = lib.ucp_worker_progress(handle_) != 0;
  if (open_inbox_ == nullptr) PostInboxes();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  return moved;
}

void Worker::Drain() {
  int polls = 0;
  while (polls < kMaxPolls && Progress()) ++polls;
}

ucp_datatype_t Worker::InboxType() {
  static const ucp_datatype_t type = MakeDatatype(
      {.packed_size = [](void*) { return kTcpPacketBytes; },
       .unpack =
           [](void* self, size_t offset, const void* data, size_t bytes) {
             Inbox& inbox = *static_cast<Inbox*>(self);
             inbox.worker->OnFragment(inbox, offset, {static_cast<const std::byte*>(data), bytes});
             return UCS_OK;
           }});
  return type;
}

// A packet that UCX already has completes its receive before the post returns.
void Worker::PostInboxes() {
  if (stopping_ || std::exchange(posting_, true)) return;
  while (open_inbox_ == nullptr) {
    if (spare_inboxes_.empty()) spare_inboxes_.push_back({this});
    Inbox& inbox = spare_inboxes_.front();
    ucp_request_param_t params;
    params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    params.datatype = InboxType();
    params.user_data = &inbox;
    params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t*, void* self) {
      Inbox& received = *static_cast<Inbox*>(self);
      received.worker->OnReceived(received, status);
    };
    open_inbox_ = &inbox;
    void* const request =
        lib.ucp_tag_recv_nbx(handle_, &inbox, 1, kPacketTag, ~ucp_tag_t{0}, &params);
    if (!UCS_PTR_IS_PTR(request)) {
      open_inbox_ = nullptr;
      Check(UCS_PTR_STATUS(request), "post a receive");
    } else if (open_inbox_ == nullptr && inbox.fragments.empty()) {
      lib.ucp_request_free(request);
    } else {
      inbox.request = request;
      inboxes_.splice(inboxes_.begin(), spare_inboxes_, spare_inboxes_.begin());
    }
  }
  posting_ = false;
}

void Worker::OnFragment(Inbox& inbox, size_t offset, std::span<const std::byte> data) noexcept {
  if (stopping_ || failure_ || data.empty()) return;
  try {
    if (offset == 0 && IsWholePacket(data)) return handler_(data);
    inbox.fragments.resize(std::max(inbox.fragments.size(), offset + data.size()));
    std::memcpy(&inbox.fragments[offset], data.data(), data.size());
    // The rest may never come, so other senders get another inbox.
    if (open_inbox_ == &inbox) open_inbox_ = nullptr;
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void Worker::OnReceived(Inbox& inbox, ucs_status_t status) noexcept {
  if (open_inbox_ == &inbox) open_inbox_ = nullptr;
  if (inbox.request != nullptr) {
    lib.ucp_request_free(std::exchange(inbox.request, nullptr));
    const auto place = std::ranges::find(inboxes_, &inbox, [](Inbox& each) { return &each; });
    spare_inboxes_.splice(spare_inboxes_.end(), inboxes_, place);
  }
  try {
    const std::vector<std::byte> packet = std::exchange(inbox.fragments, {});
    if (status == UCS_OK && !stopping_ && !failure_ && IsWholePacket(packet)) handler_(packet);
    PostInboxes();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

ucp_ep_h Worker::Connect(std::string_view address, ucp_err_handler_t on_error) const {
  const ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = on_error};
  const LogCapture capture;
  ucp_ep_h endpoint = nullptr;
  Check(lib.ucp_ep_create(handle_, &params, &endpoint), "connect");
  return endpoint;
}

void* Worker::Send(ucp_ep_h endpoint, Packet& packet) {
  // UCX's quickest path takes only plain memory. A longer packet it might register, and not copy.
  constexpr size_t kMaxPlainBytes = 1024;
  if (packet.tail.empty() && packet.head_bytes <= kMaxPlainBytes) {
    return lib.ucp_tag_send_nbx(endpoint, packet.head.data(), packet.head_bytes, kPacketTag,
                                &kPlain);
  }
  ucp_request_param_t params;
  params.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
  params.datatype = PacketType();
  return lib.ucp_tag_send_nbx(endpoint, &packet, 1, kPacketTag, &params);
}

void Worker::ForceClose(ucp_ep_h endpoint) {
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
  void* const request = lib.ucp_ep_close_nbx(endpoint, &force);
  if (UCS_PTR_IS_PTR(request)) force_closes_.push_back(request);
}

void Worker::FinishForceCloses() {
  for (int polls = 0; polls < kMaxPolls && !force_closes_.empty(); ++polls) {
    lib.ucp_worker_progress(handle_);
    std::erase_if(force_closes_, [](void* request) {
      if (lib.ucp_request_check_status(request) == UCS_INPROGRESS) return false;
      lib.ucp_request_free(request);
      return true;
    });
  }
  for (void* request : std::exchange(force_closes_, {})) lib.ucp_request_free(request);
}

}  // namespace plait::ucx
