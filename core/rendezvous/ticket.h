// What a join keeps in the store, which anyone may be able to read and write.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/net/link.h"
#include "core/net/wire.h"

namespace plait::core {

// Says where rank 0's desk is.
struct Ticket {
  static std::string Key(std::string_view group) { return Cat("plait/", group, "/ticket"); }
  // Throws if it is malformed.
  static Ticket Decode(std::string_view text) {
    Reader reader(text);
    return {reader.Number(), Address::Parse(reader.Bytes()), std::string(reader.Bytes())};
  }
  std::string Text() const { return Encode(job, desk.ToString(), host); }

  uint64_t job;
  Address desk;
  std::string host;  // As HostIdentity gives it.
};

// From a rank on another host, which cannot reach a desk on loopback.
struct MoveRequest {
  static std::string Key(std::string_view group) { return Cat("plait/", group, "/move"); }
  // Holds the signature of a request that rank 0 could not verify.
  static std::string RefusalKey(std::string_view group) { return Cat("plait/", group, "/refused"); }
  static MoveRequest Decode(std::string_view text) {
    Reader reader(text);
    return {reader.Number(),
            {reader.Number(), reader.Number()},
            std::string(reader.Bytes()),
            reader.Strings(),
            std::string(reader.Bytes())};
  }
  std::string Signed() const { return Encode(job, caller.job, caller.rank, host, addresses); }
  std::string Text() const { return Signed() + Encode(signature); }

  uint64_t job;
  Caller caller;
  std::string host;
  std::vector<std::string> addresses;
  std::string signature{};
};

}  // namespace plait::core
