// A store in one file, which may be on a network file system. The file is a log of assignments, so
// that a writer's death loses at most its own. It starts afresh whenever the store becomes empty.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/net/wire.h"
#include "core/os/backoff.h"
#include "core/os/process.h"
#include "core/store/table.h"
#include "plait/mutex.hpp"

namespace plait::core {
namespace {

// The format's name and version, then random bytes that change when the log starts afresh.
constexpr std::string_view kFormatName = "plait-store ";
constexpr std::string_view kFormat = "plait-store 1\n";
constexpr size_t kHeaderBytes = kFormat.size() + 8;

class FileStore : public Store {
 public:
  FileStore(const std::string& path, uint64_t timeout_ms)
      : path_(std::filesystem::absolute(path)), timeout_ms_(timeout_ms) {
    const MutexLock lock(mutex_);
    CatchUp(OpenLocked());
  }

  std::string url() const override { return "file://" + path_; }

 private:
  StoreReply Perform(const StoreRequest& request) override {
    if (request.verb != Verb::kWait) return Transact(request);
    Backoff backoff(After(request.timeout_ms));
    while (!Transact(request).ok) {
      if (!backoff.Pause()) return {false};
    }
    return {};
  }

  StoreReply Transact(const StoreRequest& request) {
    const MutexLock lock(mutex_);
    const Descriptor file = OpenLocked();
    CatchUp(file);
    StoreReply reply = table_.Apply(request);
    if (!reply.ok || request.verb == Verb::kGet || request.verb == Verb::kWait) {
      return reply;
    }
    const std::optional<std::string_view> value = table_.Find(request.key);
    if (table_.empty()) {
      Reset(file);
    } else {
      Append(file, Encode(Encode(request.key, value.has_value(), value.value_or(""))));
    }
    return reply;
  }

  // Opening for each call is what makes a network file system show other hosts' writes.
  Descriptor OpenLocked() const {
    Descriptor file([&] { return open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600); });
    if (!file) FailWithErrno("cannot open the store file ", Quote(path_));
    const struct flock whole{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    Backoff backoff(After(timeout_ms_));
    while (fcntl(file.get(), F_OFD_SETLK, &whole) != 0) {
      if (errno != EAGAIN && errno != EACCES) FailWithErrno("cannot lock ", Quote(path_));
      if (!backoff.Pause()) {
        Fail(PLAIT_ERROR_TIMEOUT, "another process has held the store file ", Quote(path_),
             " locked for ", timeout_ms_, " ms; look for a stopped rank");
      }
    }
    return file;
  }

  std::string Read(const Descriptor& file, uint64_t offset, uint64_t bytes) const {
    std::string data(bytes, '\0');
    for (uint64_t done = 0; done < bytes;) {
      const ssize_t got =
          pread(file.get(), data.data() + done, bytes - done, static_cast<off_t>(offset + done));
      if (got < 0) FailWithErrno("cannot read the store file ", Quote(path_));
      if (got == 0) Fail(PLAIT_ERROR_SYSTEM, "the store file ", Quote(path_), " was cut short");
      done += got;
    }
    return data;
  }

  // Replaces whatever follows the last whole record.
  void Append(const Descriptor& file, std::string_view data) PLAIT_REQUIRES(mutex_) {
    bool written = ftruncate(file.get(), static_cast<off_t>(end_)) == 0;
    while (written && !data.empty()) {
      const ssize_t bytes = pwrite(file.get(), data.data(), data.size(), static_cast<off_t>(end_));
      written = bytes > 0;
      if (written) end_ += bytes;
      if (written) data.remove_prefix(bytes);
    }
    if (written) return;
    header_.clear();  // The table is ahead of the file, so the next call reads it all again.
    FailWithErrno("cannot write the store file ", Quote(path_));
  }

  void Reset(const Descriptor& file) PLAIT_REQUIRES(mutex_) {
    table_ = {};
    end_ = 0;
    header_ = Cat(kFormat, RandomBytes(kHeaderBytes - kFormat.size()));
    Append(file, header_);
  }

  void CatchUp(const Descriptor& file) PLAIT_REQUIRES(mutex_) {
    struct stat status{};
    if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
      Fail(PLAIT_ERROR_INVALID, Quote(path_), " is not a regular file; name a new file");
    }
    const uint64_t size = status.st_size;
    if (size == 0) return Reset(file);
    const std::string header = Read(file, 0, std::min(size, kHeaderBytes));
    if (header.size() < kHeaderBytes || !header.starts_with(kFormat)) {
      Fail(PLAIT_ERROR_INVALID, Quote(path_),
           header.starts_with(kFormatName) ? " is a store in a format that this Plait cannot read"
                                           : " exists and is not a Plait store",
           "; it was left as it is, so name a new file");
    }
    if (header != header_ || size < end_) {
      table_ = {};
      header_ = header;
      end_ = kHeaderBytes;
    }
    Replay(Read(file, end_, size - end_));
  }

  void Replay(std::string_view log) PLAIT_REQUIRES(mutex_) {
    while (log.size() >= sizeof(uint64_t)) {
      Reader reader(log);
      const uint64_t bytes = reader.Number();
      if (bytes > reader.rest().size()) return;
      try {
        Reader record(reader.rest().substr(0, bytes));
        const std::string_view key = record.Bytes();
        table_.Assign(key, record.Number<bool>() ? std::optional(record.Bytes()) : std::nullopt);
      } catch (const Error&) {
        Fail(PLAIT_ERROR_INVALID, "the store file ", Quote(path_), " is damaged at byte ", end_,
             "; delete it, or name a new file");
      }
      end_ += sizeof(uint64_t) + bytes;
      log = reader.rest().substr(bytes);
    }
  }

  std::string path_;
  uint64_t timeout_ms_;
  Mutex mutex_;
  // The result of replaying the log that begins with `header_`, as far as byte `end_`.
  Table table_ PLAIT_GUARDED_BY(mutex_);
  std::string header_ PLAIT_GUARDED_BY(mutex_);
  uint64_t end_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::shared_ptr<Store> OpenFileStore(const std::string& path, uint64_t timeout_ms) {
  return std::make_shared<FileStore>(path, timeout_ms);
}

}  // namespace plait::core
