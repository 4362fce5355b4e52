// The signals that a launcher catches on behalf of its children.
//
// Terminals, `timeout`, Slurm and systemd signal the children too, and a signal does not say whom
// else it went to. So an idle child, the witness, reports the signals that it gets.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <optional>
#include <set>
#include <vector>

namespace plait::tools {

class Signals {
 public:
  struct Caught {
    // Then it must not be sent again, which could interrupt a handler that is saving.
    bool HasReached(pid_t process) const { return reached_group && getpgid(process) == getpgrp(); }

    int number;
    bool reached_group;  // The other processes of this process group have had it.
  };

  // Blocks the signals, so call it before starting the children. It blocks SIGPIPE too, and never
  // reports it.
  Signals();
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  ~Signals();

  // Call it after starting the children, or it could report a signal that some of them missed.
  void StartWitness();
  // Appends the descriptors that become readable when a signal arrives.
  void Watch(std::vector<pollfd>& watched) const;
  // Gathers the signals that come close together, and then returns each once. So keep calling it.
  std::vector<Caught> Take();
  // Whether a later Take will return something.
  bool AnyPending();
  pid_t witness() const { return witness_; }

 private:
  using Clock = std::chrono::steady_clock;

  // True if `caught_` has grown.
  bool ReadOwn();
  // True at the answer to a flush, or if the witness is gone. False after `ms` of silence.
  bool ReadWitness(int ms);
  // Returns once `witnessed_` has all that the witness was sent, however late it runs.
  void FlushWitness();

  int signals_;
  int witness_socket_ = -1;
  pid_t witness_ = -1;
  std::vector<int> caught_;
  std::set<int> witnessed_;
  std::optional<Clock::time_point> gather_until_;
};

}  // namespace plait::tools
