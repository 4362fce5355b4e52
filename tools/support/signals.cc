#include "tools/support/signals.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <system_error>
#include <utility>

namespace plait::tools {
namespace {

// `timeout` signals its child and then its group, and Slurm each process in turn.
constexpr std::chrono::milliseconds kGatherFor(200);
// The witness sends a byte for each signal. It answers this byte with the same, after the others.
constexpr char kFlush = 0;

int BlockSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    // Under nohup, for one, a signal is meant to be ignored.
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  sigset_t blocked = signals;
  sigaddset(&blocked, SIGPIPE);
  sigprocmask(SIG_BLOCK, &blocked, nullptr);
  return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

// Zero if none is pending.
int NextSignal(int signals) {
  signalfd_siginfo caught{};
  return read(signals, &caught, sizeof(caught)) > 0 ? static_cast<int>(caught.ssi_signo) : 0;
}

void SendByte(int socket, char byte) { send(socket, &byte, 1, MSG_NOSIGNAL); }

// After a fork, so it makes only system calls.
[[noreturn]] void RunWitness(int signals, int socket, size_t command_line_bytes) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Otherwise `pkill plait` would signal the witness, and seem to have reached the ranks.
  constexpr const char* kName = "signal-witness";
  prctl(PR_SET_NAME, kName);
  if (command_line_bytes != 0) std::strncpy(program_invocation_name, kName, command_line_bytes - 1);
  for (;;) {
    std::array<pollfd, 2> watched{{{signals, POLLIN, 0}, {socket, POLLIN, 0}}};
    poll(watched.data(), watched.size(), -1);
    char asked = 0;
    const bool flushes = watched[1].revents != 0;
    if (flushes && read(socket, &asked, 1) <= 0) _exit(0);
    while (const int signal = NextSignal(signals)) SendByte(socket, static_cast<char>(signal));
    if (flushes) SendByte(socket, kFlush);
  }
}

}  // namespace

Signals::Signals() : signals_(BlockSignals()) {}

Signals::~Signals() {
  close(signals_);
  close(witness_socket_);
}

void Signals::StartWitness() {
  std::ifstream command_line("/proc/self/cmdline");
  const size_t command_line_bytes = std::distance(std::istreambuf_iterator(command_line), {});
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0) witness_ = fork();
  if (witness_ < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
  if (witness_ == 0) {
    close(ends[0]);
    RunWitness(signals_, ends[1], command_line_bytes);
  }
  close(ends[1]);
  witness_socket_ = ends[0];
  FlushWitness();
}

void Signals::Watch(std::vector<pollfd>& watched) const {
  for (const int fd : {signals_, witness_socket_}) watched.push_back({fd, POLLIN, 0});
}

bool Signals::ReadWitness(int ms) {
  pollfd watched{witness_socket_, POLLIN, 0};
  while (witness_socket_ >= 0 && poll(&watched, 1, ms) > 0) {
    char signal = kFlush;
    if (read(witness_socket_, &signal, 1) <= 0) close(std::exchange(witness_socket_, -1));
    if (signal == kFlush) return true;
    witnessed_.insert(signal);
  }
  return witness_socket_ < 0;
}

void Signals::FlushWitness() {
  SendByte(witness_socket_, kFlush);
  // It may have been stopped with the group, and not continued with this process.
  while (!ReadWitness(50)) kill(witness_, SIGCONT);
}

bool Signals::ReadOwn() {
  const size_t before = caught_.size();
  while (const int signal = NextSignal(signals_)) {
    if (std::ranges::count(caught_, signal) == 0) caught_.push_back(signal);
  }
  return caught_.size() > before;
}

bool Signals::AnyPending() {
  ReadOwn();
  return !caught_.empty();
}

std::vector<Signals::Caught> Signals::Take() {
  ReadOwn();
  ReadWitness(0);
  // What the witness alone got is dropped in the same way, so that it hides no later signal.
  if (caught_.empty() && witnessed_.empty()) return {};
  if (!gather_until_) gather_until_ = Clock::now() + kGatherFor;
  if (Clock::now() < *gather_until_) return {};
  gather_until_.reset();
  // The two must agree on a signal that arrives meanwhile.
  do FlushWitness();
  while (ReadOwn());
  std::vector<Caught> taken;
  for (const int signal : std::exchange(caught_, {})) {
    taken.push_back({signal, witnessed_.contains(signal)});
  }
  witnessed_.clear();
  return taken;
}

}  // namespace plait::tools
