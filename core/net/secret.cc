#include "core/net/secret.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <optional>

#include <sodium.h>

#include "core/os/descriptor.h"
#include "core/os/process.h"

namespace plait::core {
namespace {

constexpr size_t kMaxKeyFileBytes = 4096;

const unsigned char* Unsigned(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

std::string KeyDirectory() {
  if (const std::optional<std::string> home = Environment("HOME")) return *home + "/.plait";
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  if (found == nullptr) Fail(PLAIT_ERROR_SYSTEM, "HOME is not set");
  return Cat(entry.pw_dir, "/.plait");
}

// Nothing if there is no such file.
std::optional<std::string> ReadKeyFile(const std::string& path) {
  const Descriptor file([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) FailWithErrno("cannot read ", Quote(path));
  // A home such as /tmp lets another user put a key there first.
  if (status.st_uid != geteuid() && status.st_uid != 0) {
    Fail(PLAIT_ERROR_INVALID, Quote(path), " belongs to another user");
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    Fail(PLAIT_ERROR_INVALID, "other users can open ", Quote(path), ", so `chmod 600` it");
  }
  std::string bytes(kMaxKeyFileBytes, '\0');
  const ssize_t got = read(file.get(), bytes.data(), bytes.size());
  if (got < 0) FailWithErrno("cannot read ", Quote(path));
  std::string_view key(bytes.data(), got);
  // An editor may add a byte order mark.
  if (key.starts_with("\xEF\xBB\xBF")) key.remove_prefix(3);
  if (Trim(key).empty()) Fail(PLAIT_ERROR_INVALID, Quote(path), " is empty, so remove it");
  return std::string(Trim(key));
}

// Ranks on many hosts may do this at once. link() lets one win, and shows nobody half a file.
void MakeKeyFile(const std::string& directory, const std::string& path) {
  if (mkdir(directory.c_str(), 0700) != 0 && errno != EEXIST) {
    FailWithErrno("cannot make ", Quote(directory));
  }
  const std::string key =
      Cat(Hex(RandomId()), Hex(RandomId()), Hex(RandomId()), Hex(RandomId()), "\n");
  std::string draft = path + ".XXXXXX";
  const Descriptor file([&] { return mkostemp(draft.data(), O_CLOEXEC); });
  if (!file) FailWithErrno("cannot write in ", Quote(directory));
  const bool made = write(file.get(), key.data(), key.size()) == std::ssize(key) &&
                    fsync(file.get()) == 0 &&
                    (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const int error = errno;
  unlink(draft.c_str());
  errno = error;
  if (!made) FailWithErrno("cannot write ", Quote(path));
}

}  // namespace

Secret::Secret(bool required)
    : required_(required), given_(required ? Environment("PLAIT_JOB_SECRET").value_or("") : "") {}

std::string Secret::For(LinkKind kind) const {
  if (chosen() || kind == LinkKind::kUnix) return given_;
  try {
    const std::string directory = KeyDirectory();
    const std::string path = directory + "/secret";
    std::optional<std::string> key = ReadKeyFile(path);
    if (!key && kind == LinkKind::kNetwork) {
      MakeKeyFile(directory, path);
      key = ReadKeyFile(path);
      if (!key)
        Fail(PLAIT_ERROR_INVALID, Quote(path), " is a link that leads nowhere, so remove it");
    }
    // With no key file, use a secret that nobody has, so that the handshake fails.
    return key.value_or(RandomBytes(kSignatureBytes));
  } catch (const Error& error) {
    Fail(error.status(), "a job across hosts needs a secret, but ", error.what(),
         "; or set PLAIT_JOB_SECRET to the same long random text on every rank");
  }
}

std::string Sign(std::string_view key, std::string_view message) {
  static_assert(kSignatureBytes == crypto_auth_hmacsha256_BYTES);
  crypto_auth_hmacsha256_state state;
  crypto_auth_hmacsha256_init(&state, Unsigned(key), key.size());
  crypto_auth_hmacsha256_update(&state, Unsigned(message), message.size());
  std::string signature(kSignatureBytes, '\0');
  crypto_auth_hmacsha256_final(&state, reinterpret_cast<unsigned char*>(signature.data()));
  return signature;
}

bool Verify(std::string_view key, std::string_view message, std::string_view signature) {
  return signature.size() == kSignatureBytes &&
         crypto_verify_32(Unsigned(signature), Unsigned(Sign(key, message))) == 0;
}

}  // namespace plait::core
