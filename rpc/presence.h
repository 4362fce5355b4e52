// Shows whether a job has a member at an address, so that exactly one newcomer starts it.
//
// A store cannot show that: a file outlives its job, and a port is free for a moment whenever its
// server leaves. So each member holds something that the kernel takes back when it dies. For a file
// that is a shared lock. For a port it is a UDP socket on loopback, which receives nothing.
#pragma once

#include <cstdint>
#include <string>

namespace plait::rpc::detail {

class Presence {
 public:
  explicit Presence(std::string lock_path) : path_(std::move(lock_path)) {}
  explicit Presence(uint16_t port) : port_(port) {}
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence() { Release(); }

  // False, and holds nothing, if any other holds it.
  bool HoldIfFirst();
  void Hold();
  void Release();

 private:
  void Open();
  // False if another's hold is in the way.
  bool Take(bool is_shared) const;
  void Share() const;
  [[noreturn]] void Fail() const;

  const std::string path_;
  const uint16_t port_ = 0;
  int descriptor_ = -1;
};

}  // namespace plait::rpc::detail
