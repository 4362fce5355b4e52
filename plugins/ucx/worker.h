// A UCP worker that moves packets. Calls on it may come from any thread, one at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <exception>
#include <functional>
#include <list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plugins/boundary/file.h"
#include "plugins/ucx/library.h"
#include "plugins/ucx/wire.h"

namespace plait::ucx {

// A packet to send. Its last data can stay in the user's buffer, for UCX to copy from there.
struct Packet {
  size_t bytes() const { return head_bytes + tail.size(); }
  void Append(const void* data, size_t count) {
    if (count != 0) std::memcpy(&head[head_bytes], data, count);
    head_bytes += count;
  }
  // Copies the tail, so that the packet refers to no other memory.
  void Detach() {
    Append(tail.data(), tail.size());
    tail = {};
  }

  size_t head_bytes = 0;
  std::span<const std::byte> tail;
  bool closed = false;  // It takes no more records.
  std::array<std::byte, kTcpPacketBytes> head;
};

class Worker {
 public:
  // Gets each packet that arrives, inside Progress, and must not call UCX.
  using Handler = std::function<void(std::span<const std::byte>)>;

  // `epoll` watches its event descriptor for as long as it lives.
  Worker(ucp_context_h context, const plugin::File& epoll, const Handler& handler);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Afterwards, nothing touches the buffers of its requests.
  ~Worker() { Stop(); }

  ucp_worker_h get() const { return handle_; }
  const std::string& address() const { return address_; }
  // The descriptors that the worker is likely to have opened.
  std::span<const int> descriptors() const { return descriptors_; }
  // Returns whether anything happened. Throws what the handler threw.
  bool Progress();
  // Calls Progress until nothing happens, within a bound.
  void Drain();

  // `on_error` runs inside Progress.
  ucp_ep_h Connect(std::string_view address, ucp_err_handler_t on_error) const;
  // Returns what ucp_tag_send_nbx does. If that is a request, UCX reads the packet later.
  static void* Send(ucp_ep_h endpoint, Packet& packet);
  // Begins to close the endpoint, with no help from its peer. Its requests end in Progress. Unsafe
  // over TCP: UCX keeps a connection that has data unsent, and uses it after freeing it if the peer
  // forces it closed too.
  void ForceClose(ucp_ep_h endpoint);

 private:
  // A receive for the next packet, which UCX "unpacks" by showing it to the handler in place.
  struct Inbox {
    Worker* worker;
    void* request = nullptr;
    std::vector<std::byte> fragments;  // Only if the user's settings made UCX split the packet.
  };

  static ucp_datatype_t InboxType();
  void Start();
  void Stop();
  // Progresses until the forced closes are over, or gives up on them.
  void FinishForceCloses();
  void PostInboxes();
  void OnFragment(Inbox& inbox, size_t offset, std::span<const std::byte> data) noexcept;
  void OnReceived(Inbox& inbox, ucs_status_t status) noexcept;

  const Handler& handler_;
  ucp_worker_h handle_ = nullptr;
  int epoll_;
  int events_ = -1;
  std::string address_;
  std::vector<int> descriptors_;
  std::list<Inbox> inboxes_;
  std::list<Inbox> spare_inboxes_;
  Inbox* open_inbox_ = nullptr;  // Posted, and not matched yet.
  bool posting_ = false;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<void*> force_closes_;
};

}  // namespace plait::ucx
