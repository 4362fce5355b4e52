// A switch between TAP devices that delays every frame, since many kernels are built without netem.
//   relay MICROSECONDS TAP...
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// Frames keep the header that describes their offloads, so TCP's 64 KiB segments pass whole.
constexpr size_t kOffloadHeaderBytes = 10;
constexpr size_t kAddressBytes = 6;
constexpr size_t kLargestFrame = 66 << 10;

int OpenTap(const char* name) {
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  std::snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) != 0 ||
      ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6) != 0) {
    std::perror(name);
    std::exit(1);
  }
  return tap;
}

class Relay {
 public:
  Relay(std::chrono::microseconds delay, std::vector<pollfd> taps)
      : delay_(delay), taps_(std::move(taps)) {}

  void Step() {
    const std::chrono::nanoseconds wait =
        held_.empty() ? delay_ * 100 : held_.front().due - Clock::now();
    const int64_t nanoseconds = std::max<int64_t>(wait.count(), 0);
    const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    ppoll(taps_.data(), taps_.size(), &timeout, nullptr);
    for (const pollfd& tap : taps_) {
      if ((tap.revents & POLLIN) != 0) Receive(tap.fd);
    }
    while (!held_.empty() && held_.front().due <= Clock::now()) {
      Deliver(held_.front());
      spare_.push_back(std::move(held_.front().data));
      held_.pop_front();
    }
  }

 private:
  struct Frame {
    Clock::time_point due;
    int source;
    std::string data;
    ssize_t bytes;
  };

  void Receive(int tap) {
    for (;;) {
      if (spare_.empty()) spare_.emplace_back(kLargestFrame, '\0');
      std::string& data = spare_.back();
      const ssize_t bytes = read(tap, data.data(), data.size());
      if (bytes <= 0) return;
      tap_by_address_[data.substr(kOffloadHeaderBytes + kAddressBytes, kAddressBytes)] = tap;
      held_.push_back({Clock::now() + delay_, tap, std::move(data), bytes});
      spare_.pop_back();
    }
  }

  void Deliver(const Frame& frame) {
    const auto known = tap_by_address_.find(frame.data.substr(kOffloadHeaderBytes, kAddressBytes));
    for (const pollfd& tap : taps_) {
      if (known == tap_by_address_.end() ? tap.fd != frame.source : tap.fd == known->second) {
        if (write(tap.fd, frame.data.data(), frame.bytes) < 0) std::perror("relay");
      }
    }
  }

  std::chrono::microseconds delay_;
  std::vector<pollfd> taps_;
  std::map<std::string, int> tap_by_address_;
  std::deque<Frame> held_;
  std::vector<std::string> spare_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  std::vector<pollfd> taps;
  for (int i = 2; i < argc; ++i) taps.push_back({OpenTap(argv[i]), POLLIN, 0});
  // A network does not wait for spinning ranks to give up their cores.
  const sched_param priority{.sched_priority = 1};
  if (sched_setscheduler(0, SCHED_FIFO, &priority) != 0) {
    std::fputs("relay: without real-time priority, the delay may be longer than asked\n", stderr);
  }
  prctl(PR_SET_TIMERSLACK, 1);
  Relay relay(std::chrono::microseconds(std::stoi(argv[1])), std::move(taps));
  for (;;) relay.Step();
}
