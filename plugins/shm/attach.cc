#include "plugins/shm/attach.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

namespace plait::shm {
namespace {

constexpr size_t kFilesPerMessage = 64;
constexpr int kPollMs = 10;

struct Greeting {
  uint64_t token;
  int64_t rank;
};

bool SameUser(const File& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

void Pause(const plait_setup& setup, std::span<pollfd> watched) {
  if (poll(watched.data(), watched.size(), kPollMs) <= 0) CheckHost(setup.check(&setup));
}

// A greeting, and room for descriptors.
struct Envelope {
  explicit Envelope(Greeting greeting = {}) : body(greeting) {}

  Greeting body;
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kFilesPerMessage * sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

void SendFiles(const plait_setup& setup, const File& socket, Greeting greeting,
               std::span<const int> fds) {
  Envelope envelope(greeting);
  envelope.header.msg_controllen = CMSG_SPACE(fds.size_bytes());
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(fds.size_bytes());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  while (sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) < 0) {
    // Linux limits how many descriptors a user has in flight; they land as the ranks read.
    if (errno != EAGAIN && errno != ETOOMANYREFS && errno != EINTR) {
      FailWithErrno("cannot pass shared memory on", PLAIT_ERROR_PEER_LOST);
    }
    Pause(setup, {});
  }
}

enum class Arrival : uint8_t { kNothingYet, kMessage, kClosed };

Arrival ReceiveFiles(const File& socket, Greeting& greeting, std::vector<File>& files) {
  Envelope envelope;
  const ssize_t got = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return Arrival::kNothingYet;
  if (got <= 0) return Arrival::kClosed;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    std::array<int, kFilesPerMessage> fds{};
    const size_t count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    std::memcpy(fds.data(), CMSG_DATA(rights), count * sizeof(int));
    for (size_t i = 0; i < count; ++i) files.emplace_back(fds[i]);
  }
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error(PLAIT_ERROR_LIMIT, "too many open files; raise `ulimit -n`");
  }
  greeting = envelope.body;
  return Arrival::kMessage;
}

File MakeSegment(uint64_t bytes) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw Error(PLAIT_ERROR_LIMIT, "cannot make the shared segment; raise `ulimit -f`");
  }
  File segment(memfd_create("plait-shm", MFD_CLOEXEC));
  if (!segment || ftruncate(segment.get(), static_cast<off_t>(bytes)) != 0) {
    FailWithErrno("cannot make the shared segment");
  }
  return segment;
}

// Returns each rank's connection, and fills in its heap. Strangers are dropped.
std::vector<File> Admit(const plait_setup& setup, const File& desk, Attachment& attachment) {
  std::vector<File> members(setup.size);
  std::vector<File> callers;
  for (int admitted = 1; admitted < setup.size;) {
    std::vector<pollfd> watched{{desk.get(), POLLIN, 0}};
    for (const File& caller : callers) watched.push_back({caller.get(), POLLIN, 0});
    Pause(setup, watched);
    CheckHost(setup.check(&setup));
    File socket(accept4(desk.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && LimitBehind(errno) != nullptr) FailWithErrno("cannot accept a rank");
    if (socket && SameUser(socket)) callers.push_back(std::move(socket));
    for (File& caller : callers) {
      Greeting greeting{};
      std::vector<File> files;
      if (ReceiveFiles(caller, greeting, files) == Arrival::kNothingYet) continue;
      File heard = std::move(caller);
      const int64_t rank = greeting.rank;
      if (files.size() != 1 || rank < 1 || rank >= setup.size || members[rank] ||
          greeting.token != attachment.contacts[rank].token) {
        continue;
      }
      members[rank] = std::move(heard);
      attachment.heaps[rank] = std::move(files[0]);
      ++admitted;
    }
    std::erase_if(callers, [](const File& caller) { return !caller; });
  }
  return members;
}

void Distribute(const plait_setup& setup, const File& desk, File own_heap, uint64_t segment_bytes,
                Attachment& attachment) {
  attachment.segment = MakeSegment(segment_bytes);
  attachment.heaps.resize(setup.size);
  attachment.heaps[0] = std::move(own_heap);
  const std::vector<File> members = Admit(setup, desk, attachment);
  std::vector<int> fds;
  for (const File& file : attachment.heaps) fds.push_back(file.get());
  fds.push_back(attachment.segment.get());
  for (int rank = 1; rank < setup.size; ++rank) {
    for (size_t at = 0; at < fds.size(); at += kFilesPerMessage) {
      SendFiles(setup, members[rank], {},
                std::span(fds).subspan(at, std::min(kFilesPerMessage, fds.size() - at)));
    }
  }
}

void Fetch(const plait_setup& setup, const File& own_heap, Attachment& attachment) {
  const File socket = Socket(SOCK_SEQPACKET);
  const SocketName& desk = attachment.contacts[0].desk;
  while (connect(socket.get(), desk.address(), sizeof(desk.name)) != 0) {
    if (errno != EAGAIN) {
      FailWithErrno(
          "shm needs all ranks on one host and in one network namespace, but rank 0 is out of "
          "reach",
          PLAIT_ERROR_PEER_LOST);
    }
    Pause(setup, {});
  }
  if (!SameUser(socket)) {
    throw Error(PLAIT_ERROR_UNAVAILABLE, "rank 0 runs as another user; run all ranks as one");
  }
  const int fd = own_heap.get();
  SendFiles(setup, socket, {attachment.contacts[setup.rank].token, setup.rank}, {&fd, 1});
  while (std::ssize(attachment.heaps) <= setup.size) {
    pollfd watched{socket.get(), POLLIN, 0};
    Pause(setup, {&watched, 1});
    if (Greeting unused{}; ReceiveFiles(socket, unused, attachment.heaps) == Arrival::kClosed) {
      throw Error(PLAIT_ERROR_PEER_LOST, "rank 0 did not hand over the shared memory");
    }
  }
  attachment.segment = std::move(attachment.heaps.back());
  attachment.heaps.pop_back();
}

}  // namespace

Attachment Attach(const plait_setup& setup, uint64_t segment_bytes, uint64_t& token) {
  token = RandomWord();
  Contact own{};
  own.bell = SocketName::Random("plait-shm-");
  own.desk = SocketName::Random("plait-shm-");
  own.pid = getpid();
  own.token = token;
  own.cache_bytes = std::max(0L, sysconf(_SC_LEVEL2_CACHE_SIZE));
  own.token_address = reinterpret_cast<uintptr_t>(&token);

  Attachment attachment{.bell = Bound(SOCK_DGRAM, own.bell)};
  // Unread wake-ups count against their sender, who may have one out for every rank.
  const int buffer_bytes = 1 << 20;
  setsockopt(attachment.bell.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes, sizeof(buffer_bytes));
  const File desk = setup.rank == 0 ? Bound(SOCK_SEQPACKET, own.desk) : File();
  if (desk && listen(desk.get(), SOMAXCONN) != 0) FailWithErrno("cannot listen on a Unix socket");

  for (const std::string& blob : Allgather(setup, {reinterpret_cast<char*>(&own), sizeof(own)})) {
    std::memcpy(&attachment.contacts.emplace_back(), blob.data(),
                std::min(blob.size(), sizeof(own)));
  }

  const int heap_descriptor = heap->descriptor();
  File own_heap(heap_descriptor < 0 ? -1 : fcntl(heap_descriptor, F_DUPFD_CLOEXEC, 0));
  if (!own_heap) FailWithErrno("cannot share this process's heap");
  if (setup.rank == 0) {
    Distribute(setup, desk, std::move(own_heap), segment_bytes, attachment);
  } else {
    Fetch(setup, own_heap, attachment);
  }
  return attachment;
}

}  // namespace plait::shm
