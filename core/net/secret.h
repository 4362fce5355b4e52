// The secret that a job's processes prove to each other.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace plait::core {

// How a connection is made, which decides the secret that it needs.
enum class LinkKind : uint8_t {
  kUnix,      // On this host, and the kernel says that it is this user's. Needs no secret.
  kLoopback,  // Over TCP, perhaps another user's. Reads the key file, but never makes it.
  kNetwork,
};

class Secret {
 public:
  // Reads PLAIT_JOB_SECRET. Unless it is `required`, the secret is empty for everyone.
  explicit Secret(bool required = true);

  // PLAIT_JOB_SECRET, or else the user's key file. Throws if that cannot be used.
  std::string For(LinkKind kind) const;
  // Whether the user has set the variable, or turned authentication off.
  bool chosen() const { return !required_ || !given_.empty(); }

 private:
  bool required_;
  std::string given_;
};

constexpr std::string_view kSecretAdvice =
    "set PLAIT_JOB_SECRET to the same long random text on every rank, or copy ~/.plait/secret from "
    "one host to the others; auth=off must be on all ranks or none";

// HMAC-SHA-256.
std::string Sign(std::string_view key, std::string_view message);
// In constant time.
bool Verify(std::string_view key, std::string_view message, std::string_view signature);
constexpr size_t kSignatureBytes = 32;

}  // namespace plait::core
