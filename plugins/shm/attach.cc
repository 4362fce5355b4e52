#include "plugins/shm/attach.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "plugins/shm/layout.h"

namespace plait::shm {
namespace {

constexpr size_t kFilesPerMessage = 64;
constexpr int kPollMs = 10;

struct Hello {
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

// A Hello, and room for descriptors.
struct FileMessage {
  explicit FileMessage(Hello hello = {}) : body(hello) {}

  Hello body;
  iovec part{&body, sizeof(body)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kFilesPerMessage * sizeof(int))> control{};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

void SendFiles(const plait_setup& setup, const File& socket, Hello hello,
               std::span<const int> fds) {
  FileMessage message(hello);
  message.header.msg_controllen = CMSG_SPACE(fds.size_bytes());
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(fds.size_bytes());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  while (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) < 0) {
    // Linux limits how many descriptors a user has in flight; they land as the ranks read.
    if (errno != EAGAIN && errno != ETOOMANYREFS && errno != EINTR) {
      FailWithErrno("cannot pass shared memory on", PLAIT_ERROR_PEER_LOST);
    }
    Pause(setup, {});
  }
}

enum class Arrival : uint8_t { kNothingYet, kMessage, kClosed };

Arrival ReceiveFiles(const File& socket, Hello& hello, std::vector<File>& files) {
  FileMessage message;
  const ssize_t got = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return Arrival::kNothingYet;
  if (got <= 0) return Arrival::kClosed;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    std::array<int, kFilesPerMessage> fds{};
    const size_t count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    std::memcpy(fds.data(), CMSG_DATA(rights), count * sizeof(int));
    for (size_t i = 0; i < count; ++i) files.emplace_back(fds[i]);
  }
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw Error(PLAIT_ERROR_LIMIT, "too many open files; raise `ulimit -n`");
  }
  hello = message.body;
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
std::vector<File> AcceptRanks(const plait_setup& setup, const File& listener,
                              Attachment& attachment) {
  std::vector<File> members(setup.size);
  std::vector<File> callers;
  for (int admitted = 1; admitted < setup.size;) {
    std::vector<pollfd> watched{{listener.get(), POLLIN, 0}};
    for (const File& caller : callers) watched.push_back({caller.get(), POLLIN, 0});
    Pause(setup, watched);
    CheckHost(setup.check(&setup));
    File socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket && LimitBehind(errno) != nullptr) FailWithErrno("cannot accept a rank");
    if (socket && SameUser(socket)) callers.push_back(std::move(socket));
    for (File& caller : callers) {
      Hello hello{};
      std::vector<File> files;
      if (ReceiveFiles(caller, hello, files) == Arrival::kNothingYet) continue;
      File heard = std::move(caller);
      const int64_t rank = hello.rank;
      if (files.size() != 1 || rank < 1 || rank >= setup.size || members[rank] ||
          hello.token != attachment.contacts[rank].token) {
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

// These two fill in the heaps, and return the segment.
File Distribute(const plait_setup& setup, const File& listener, File own_heap,
                uint64_t segment_bytes, Attachment& attachment) {
  File segment = MakeSegment(segment_bytes);
  attachment.heaps.resize(setup.size);
  attachment.heaps[0] = std::move(own_heap);
  const std::vector<File> members = AcceptRanks(setup, listener, attachment);
  std::vector<int> fds;
  for (const File& file : attachment.heaps) fds.push_back(file.get());
  fds.push_back(segment.get());
  for (int rank = 1; rank < setup.size; ++rank) {
    for (size_t at = 0; at < fds.size(); at += kFilesPerMessage) {
      SendFiles(setup, members[rank], {},
                std::span(fds).subspan(at, std::min(kFilesPerMessage, fds.size() - at)));
    }
  }
  return segment;
}

File Fetch(const plait_setup& setup, const File& own_heap, Attachment& attachment) {
  const File socket = Socket(SOCK_SEQPACKET);
  const SocketName& listener = attachment.contacts[0].listener;
  while (connect(socket.get(), listener.address(), sizeof(listener.name)) != 0) {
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
    if (Hello unused{}; ReceiveFiles(socket, unused, attachment.heaps) == Arrival::kClosed) {
      throw Error(PLAIT_ERROR_PEER_LOST, "rank 0 did not hand over the shared memory");
    }
  }
  File segment = std::move(attachment.heaps.back());
  attachment.heaps.pop_back();
  return segment;
}

}  // namespace

// If this fails, the rank is gone or its socket is readable already.
void Doorbell::Ring(int rank) const {
  sendto(socket.get(), "", 1, MSG_NOSIGNAL, names[rank].address(), sizeof(sockaddr_un));
}

void Doorbell::Clear() const {
  char byte = 0;
  for (int left = kMaxRanks; left > 0 && recv(socket.get(), &byte, 1, 0) >= 0; --left) {
  }
}

Attachment Attach(const plait_setup& setup, uint64_t segment_bytes, uint64_t& token) {
  token = RandomWord();
  Contact own{};
  own.doorbell = SocketName::Random("plait-shm-");
  own.listener = SocketName::Random("plait-shm-");
  own.pid = getpid();
  own.token = token;
  own.cache_bytes = std::max(0L, sysconf(_SC_LEVEL2_CACHE_SIZE));
  own.placement = OwnPlacement(setup);
  own.token_address = reinterpret_cast<uintptr_t>(&token);

  Attachment attachment{.doorbell = {Bound(SOCK_DGRAM, own.doorbell)}};
  // Unread wake-ups count against their sender, who may have one out for every rank.
  const int buffer_bytes = 1 << 20;
  setsockopt(attachment.doorbell.socket.get(), SOL_SOCKET, SO_SNDBUF, &buffer_bytes,
             sizeof(buffer_bytes));
  const File listener = setup.rank == 0 ? Bound(SOCK_SEQPACKET, own.listener) : File();
  if (listener) CheckErrno(listen(listener.get(), SOMAXCONN), "cannot listen on a Unix socket");

  attachment.contacts = AllgatherStructs(setup, own);
  for (const Contact& each : attachment.contacts)
    attachment.doorbell.names.push_back(each.doorbell);

  const int heap_descriptor = heap->descriptor();
  File own_heap(heap_descriptor < 0 ? -1 : fcntl(heap_descriptor, F_DUPFD_CLOEXEC, 0));
  if (!own_heap) FailWithErrno("cannot share this process's heap");
  const File segment =
      setup.rank == 0 ? Distribute(setup, listener, std::move(own_heap), segment_bytes, attachment)
                      : Fetch(setup, own_heap, attachment);
  const auto mapping = std::make_shared<Mapping>(segment, 0, segment_bytes);
  attachment.segment = {mapping, mapping->start()};
  return attachment;
}

}  // namespace plait::shm
