/* A small, whole backend, written to be read: tagged send and receive over Unix sockets,
 * between the processes of one host. The core builds every collective from these two.
 *
 * Each pair of ranks has one stream socket, which carries a header and then the bytes of each
 * message. A message that arrives before its receive is posted waits on the heap. That is simple,
 * but unbounded; a serious backend would hold large messages back at the sender.
 */
#ifndef __cplusplus
#define _GNU_SOURCE /* NOLINT: accept4 and struct ucred. */
#endif

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "plait/plugin.h"

static const plait_host* host;

typedef struct {
  uint32_t channel;
  uint32_t tag;
  uint64_t bytes;
} Header;

/* A send, a receive, or a message that no receive has claimed yet. */
typedef struct Message {
  struct Message* next;
  struct Message* previous;
  Header header;
  const plait_task* task; /* Null while it is unclaimed. */
  char* early_copy;       /* Null if it is read straight into its receive's buffer. */
  uint64_t moved;         /* Bytes written or read so far. A send counts its header too. */
  uint64_t number;        /* In the order of posting. */
  int peer;
  int unmatched; /* It is in a table. */
} Message;

typedef struct {
  Message* first;
  Message* last;
} Queue;

/* Unmatched messages, hashed by channel and tag, so that matching in any order takes linear time.
 */
typedef struct {
  Queue few; /* The only bucket, until there are many messages. */
  Queue* buckets;
  size_t bucket_count;
  size_t size;
} Table;

typedef struct {
  int socket;
  int broken;
  Queue sends;     /* The first is being written. */
  Table receives;  /* Posted, and not matched yet. */
  Table unclaimed; /* Arrived or arriving, and not matched yet. */
  Header header;   /* The one being read... */
  size_t header_read;
  Message* arriving; /* ...and then the message that follows it. */
} Peer;

struct plait_transport {
  int size;
  int epoll;
  Peer* peers;
  Table from_any; /* Receives from any source, not matched yet. */
  uint64_t posted;
};

/* ---- Queues and tables ----------------------------------------------------------------------- */

static void append(Queue* queue, Message* message) {
  message->next = NULL;
  message->previous = queue->last;
  *(queue->last ? &queue->last->next : &queue->first) = message;
  queue->last = message;
}

static Message* detach(Queue* queue, Message* message) {
  *(message->previous ? &message->previous->next : &queue->first) = message->next;
  *(message->next ? &message->next->previous : &queue->last) = message->previous;
  return message;
}

static Queue* bucket(Table* table, const Header* key) {
  const uint64_t hash = ((uint64_t)key->channel << 32 | key->tag) * UINT64_C(0x9e3779b97f4a7c15);
  return table->buckets ? &table->buckets[(hash >> 32) * table->bucket_count >> 32] : &table->few;
}

/* Empties the table. Messages with one channel and tag keep their order. */
static Queue take_all(Table* table) {
  Queue all = table->few;
  for (size_t i = 0; i < table->bucket_count; ++i) {
    Queue* each = &table->buckets[i];
    while (each->first) append(&all, detach(each, each->first));
  }
  free(table->buckets);
  memset(table, 0, sizeof(*table));
  return all;
}

/* Without the memory, the table only gets slower. */
static void grow(Table* table) {
  const size_t size = table->size;
  Queue* buckets = (Queue*)calloc(2 * size, sizeof(Queue));
  if (!buckets) return;
  Queue all = take_all(table);
  *table = (Table){.buckets = buckets, .bucket_count = 2 * size, .size = size};
  while (all.first) {
    Message* message = detach(&all, all.first);
    append(bucket(table, &message->header), message);
  }
}

static void insert(Table* table, Message* message) {
  if (++table->size > table->bucket_count + 8) grow(table);
  append(bucket(table, &message->header), message);
  message->unmatched = 1;
}

static Message* take(Table* table, Message* message) {
  --table->size;
  message->unmatched = 0;
  return detach(bucket(table, &message->header), message);
}

/* The oldest message with this channel and tag, or null. */
static Message* find(Table* table, const Header* key) {
  Message* message = bucket(table, key)->first;
  while (message && (message->header.channel != key->channel || message->header.tag != key->tag)) {
    message = message->next;
  }
  return message;
}

/* ---- Ending tasks ---------------------------------------------------------------------------- */

static uint64_t capacity(const plait_task* task) { return task->count * task->element_bytes; }

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Hands the task back, if there is one. The message may be in its scratch space, so this is the
 * last that we touch of either. */
static void end(Message* message, plait_status status) {
  const plait_task* task = message->task;
  plait_outcome outcome = {.struct_size = sizeof(outcome), .status = status};
  outcome.bytes = message->header.bytes; /* The core reports one that was too long. */
  outcome.message = status == PLAIT_ERROR_ABORTED ? "cancelled" : "the connection is closed";
  outcome.peer = message->peer;
  if (message->early_copy) {
    const uint64_t bytes = task ? smaller(capacity(task), outcome.bytes) : 0;
    if (status == PLAIT_OK && bytes > 0) memcpy(task->output, message->early_copy, bytes);
    free(message);
  }
  if (task) host->complete(task, &outcome);
}

static void fail_queue(Queue* queue) {
  while (queue->first) end(detach(queue, queue->first), PLAIT_ERROR_PEER_LOST);
}

static void fail_table(Table* table) {
  Queue all = take_all(table);
  fail_queue(&all);
}

/* Messages that arrived whole can still be received. */
static void break_off(Peer* peer) {
  peer->broken = 1;
  fail_queue(&peer->sends);
  fail_table(&peer->receives);
  if (peer->arriving) {
    if (peer->arriving->unmatched) take(&peer->unclaimed, peer->arriving);
    end(peer->arriving, PLAIT_ERROR_PEER_LOST);
    peer->arriving = NULL;
  }
}

/* ---- Moving bytes ---------------------------------------------------------------------------- */

/* Each makes one system call, and returns 1 if bytes moved, 0 if none can, or -1 on failure. */

static int write_some(Peer* peer) {
  Message* message = peer->sends.first;
  if (!message) return 0;
  const uint64_t of_header = smaller(message->moved, sizeof(Header));
  const uint64_t of_body = message->moved - of_header;
  struct iovec parts[2] = {{(char*)&message->header + of_header, sizeof(Header) - of_header}};
  if (message->header.bytes > 0) {
    parts[1].iov_base = (char*)message->task->input + of_body;
    parts[1].iov_len = message->header.bytes - of_body;
  }
  const struct msghdr packet = {.msg_iov = parts, .msg_iovlen = 2};
  const ssize_t written = sendmsg(peer->socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (written < 0) return errno == EAGAIN ? 0 : -1;
  message->moved += (uint64_t)written;
  if (message->moved == sizeof(Header) + message->header.bytes) {
    end(detach(&peer->sends, message), PLAIT_OK);
  }
  return 1;
}

/* Finds a home for the message whose header has just been read. */
static Message* admit(plait_transport* self, Peer* peer) {
  Message* named = find(&peer->receives, &peer->header);
  Message* any = find(&self->from_any, &peer->header);
  Message* message = NULL;
  if (any && (!named || any->number < named->number)) {
    message = take(&self->from_any, any);
  } else if (named) {
    message = take(&peer->receives, named);
  } else {
    message = (Message*)malloc(sizeof(Message) + peer->header.bytes);
    if (!message) return NULL;
    *message = (Message){.header = peer->header, .early_copy = (char*)(message + 1)};
    insert(&peer->unclaimed, message);
  }
  message->header = peer->header;
  message->peer = (int)(peer - self->peers);
  return message;
}

static int read_some(plait_transport* self, Peer* peer) {
  char overflow[4096];
  Message* message = peer->arriving;
  struct iovec part = {(char*)&peer->header + peer->header_read,
                       sizeof(Header) - peer->header_read};
  if (message) {
    char* buffer = message->early_copy ? message->early_copy : (char*)message->task->output;
    const uint64_t room = message->early_copy ? UINT64_MAX : capacity(message->task);
    const int fits = message->moved < room;
    part.iov_base = fits ? buffer + message->moved : overflow;
    part.iov_len = smaller(message->header.bytes - message->moved,
                           fits ? room - message->moved : sizeof(overflow));
  }
  const ssize_t got = recv(peer->socket, part.iov_base, part.iov_len, MSG_DONTWAIT);
  if (got <= 0) return got < 0 && errno == EAGAIN ? 0 : -1;

  if (message) {
    message->moved += (uint64_t)got;
  } else {
    peer->header_read += (size_t)got;
    if (peer->header_read < sizeof(Header)) return 1;
    peer->header_read = 0;
    message = peer->arriving = admit(self, peer);
    if (!message) return -1;
  }
  if (message->moved == message->header.bytes) {
    peer->arriving = NULL;
    if (message->task) end(message, PLAIT_OK);
  }
  return 1;
}

/* ---- What the core calls --------------------------------------------------------------------- */

/* Gives a receive a message that has arrived from this peer, or begun to, if there is one. */
static int claim(Peer* peer, const plait_task* task, const Header* key) {
  Message* early = find(&peer->unclaimed, key);
  if (!early) return 0;
  take(&peer->unclaimed, early)->task = task;
  if (early != peer->arriving) end(early, PLAIT_OK);
  return 1;
}

static void post_one(plait_transport* self, const plait_task* task) {
  const Header header = {task->channel, task->tag, capacity(task)};
  Message* message = (Message*)task->scratch;
  *message =
      (Message){.header = header, .task = task, .number = self->posted++, .peer = task->peer};
  if (task->peer == PLAIT_ANY_SOURCE) {
    for (int rank = 0; rank < self->size; ++rank) {
      if (claim(&self->peers[rank], task, &header)) return;
    }
    insert(&self->from_any, message);
    return;
  }
  Peer* peer = &self->peers[task->peer];
  if (task->kind == PLAIT_SEND) {
    append(&peer->sends, message);
  } else if (!claim(peer, task, &header)) {
    insert(&peer->receives, message);
  }
  if (peer->broken) break_off(peer);
}

static void plugin_post(plait_transport* self, const plait_task* const* tasks, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) post_one(self, tasks[i]);
}

static int is_open(const Peer* peer) { return peer->socket >= 0 && !peer->broken; }

static int is_busy(const plait_transport* self, const Peer* peer) {
  return peer->sends.first || peer->receives.size || peer->arriving ||
         (self->from_any.size && is_open(peer));
}

static int32_t plugin_progress(plait_transport* self) {
  int32_t moved = 0;
  int any_open = 0;
  for (Peer* peer = self->peers; peer < self->peers + self->size; ++peer) {
    if (!is_busy(self, peer)) continue;
    const int wrote = write_some(peer);
    if (wrote < 0) fail_queue(&peer->sends); /* What it sent before it closed can still be read. */
    const int read = read_some(self, peer);
    if (read < 0) break_off(peer);
    moved |= wrote != 0 || read != 0;
    any_open |= is_open(peer);
  }
  if (self->from_any.size && !any_open) {
    fail_table(&self->from_any);
    moved = 1;
  }
  return moved;
}

/* Optional, but without it the core has to poll. */
static int32_t plugin_arm(plait_transport* self) {
  for (Peer* peer = self->peers; peer < self->peers + self->size; ++peer) {
    struct epoll_event event = {.events = peer->sends.first ? EPOLLIN | EPOLLOUT : EPOLLIN};
    if (!is_busy(self, peer)) {
      epoll_ctl(self->epoll, EPOLL_CTL_DEL, peer->socket, NULL);
    } else if (epoll_ctl(self->epoll, EPOLL_CTL_MOD, peer->socket, &event) != 0 &&
               epoll_ctl(self->epoll, EPOLL_CTL_ADD, peer->socket, &event) != 0) {
      return -1;
    }
  }
  return self->epoll;
}

/* Optional. With it, a receive can time out alone, and under shm+NAME one from any source can take
 * a message that comes through shm. */
static void plugin_cancel(plait_transport* self, const plait_task* task) {
  Message* message = (Message*)task->scratch;
  if (!message->unmatched) return;
  Table* table = task->peer < 0 ? &self->from_any : &self->peers[task->peer].receives;
  end(take(table, message), PLAIT_ERROR_ABORTED);
}

/* This may run during any other call, so it leaves the work to progress, which now finds every
 * socket closed. */
static void plugin_abort(plait_transport* self) {
  for (int rank = 0; rank < self->size; ++rank) {
    if (self->peers[rank].socket >= 0) shutdown(self->peers[rank].socket, SHUT_RDWR);
  }
}

/* Closing a TCP socket that has unread input resets it, and drops the output that is still queued.
 * So that a port to TCP loses no completed send, this reads the input first. */
static void close_gently(int socket) {
  char unwanted[4096];
  int left = 0;
  ioctl(socket, FIONREAD, &left);
  for (ssize_t got = 1; left > 0 && got > 0; left -= (int)got) {
    got = recv(socket, unwanted, sizeof(unwanted), MSG_DONTWAIT);
  }
  close(socket);
}

static void plugin_close(plait_transport* self) {
  for (Peer* peer = self->peers; peer < self->peers + self->size; ++peer) {
    fail_table(&peer->unclaimed);
    free(peer->receives.buckets);
    if (peer->socket >= 0) close_gently(peer->socket);
  }
  free(self->from_any.buckets);
  if (self->epoll >= 0) close(self->epoll);
  free(self->peers);
  free(self);
}

/* ---- Connecting ------------------------------------------------------------------------------ */

typedef struct {
  struct sockaddr_un name;
  socklen_t length;
} Address;

static plait_status fail_with_errno(plait_status status) {
  char text[128];
  if (errno == EMFILE || errno == ENFILE) {
    return host->fail(PLAIT_ERROR_LIMIT, "too many open files; raise `ulimit -n` or fs.file-max");
  }
  return host->fail(status, strerror_r(errno, text, sizeof(text)));
}

static void collect_address(void* context, const void* data, uint64_t bytes) {
  Address** next = (Address**)context;
  memcpy((*next)++, data, smaller(bytes, sizeof(Address)));
}

/* Waits for input, for as long as the core says that the group can still be created. */
static plait_status await_input(const plait_setup* setup, int socket) {
  struct pollfd watched = {.fd = socket, .events = POLLIN};
  plait_status status = PLAIT_OK;
  while (status == PLAIT_OK && poll(&watched, 1, 10) <= 0) status = setup->check(setup);
  return status;
}

static plait_status call(plait_transport* self, const plait_setup* setup, int rank,
                         const Address* address) {
  const int fd = self->peers[rank].socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return fail_with_errno(PLAIT_ERROR_SYSTEM);
  if (connect(fd, (const struct sockaddr*)&address->name, address->length) != 0 ||
      send(fd, &setup->rank, sizeof(setup->rank), MSG_NOSIGNAL) < 0) {
    return fail_with_errno(PLAIT_ERROR_PEER_LOST);
  }
  return PLAIT_OK;
}

/* Takes one call, and counts it if it is from this user and names a rank that has not called. */
static plait_status answer(plait_transport* self, const plait_setup* setup, int listener,
                           int* answered) {
  plait_status status = await_input(setup, listener);
  if (status != PLAIT_OK) return status;
  const int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
  if (fd < 0) return fail_with_errno(PLAIT_ERROR_SYSTEM);
  struct ucred caller = {0};
  socklen_t length = sizeof(caller);
  int32_t rank = -1;
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &caller, &length) == 0 && caller.uid == geteuid()) {
    status = await_input(setup, fd);
    if (status == PLAIT_OK && recv(fd, &rank, sizeof(rank), 0) != sizeof(rank)) rank = -1;
  }
  if (rank > setup->rank && rank < setup->size && self->peers[rank].socket < 0) {
    self->peers[rank].socket = fd;
    ++*answered;
  } else {
    close(fd);
  }
  return status;
}

/* Each rank listens on a name that the kernel picks, and calls the ranks below it. */
static plait_status connect_all(plait_transport* self, const plait_setup* setup, int listener,
                                Address* addresses) {
  Address own;
  memset(&own, 0, sizeof(own));
  own.name.sun_family = AF_UNIX;
  own.length = sizeof(own.name);
  if (bind(listener, (struct sockaddr*)&own.name, sizeof(sa_family_t)) != 0 ||
      listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, (struct sockaddr*)&own.name, &own.length) != 0) {
    return fail_with_errno(PLAIT_ERROR_SYSTEM);
  }
  Address* next = addresses;
  plait_status status = setup->allgather(setup, &own, sizeof(own), collect_address, (void*)&next);
  for (int rank = 0; status == PLAIT_OK && rank < setup->rank; ++rank) {
    status = call(self, setup, rank, &addresses[rank]);
  }
  for (int answered = 0; status == PLAIT_OK && answered < setup->size - 1 - setup->rank;) {
    status = answer(self, setup, listener, &answered);
  }
  return status;
}

static plait_status plugin_open(const plait_setup* setup, plait_transport** transport) {
  plait_transport* self = (plait_transport*)malloc(sizeof(plait_transport));
  Peer* peers = (Peer*)calloc((size_t)setup->size, sizeof(Peer));
  Address* addresses = (Address*)calloc((size_t)setup->size, sizeof(Address));
  if (!self || !peers || !addresses) {
    free(self);
    free(peers);
    free(addresses);
    return host->fail(PLAIT_ERROR_LIMIT, "out of memory");
  }
  *self = (plait_transport){setup->size, epoll_create1(EPOLL_CLOEXEC), peers};
  for (int rank = 0; rank < setup->size; ++rank) peers[rank].socket = -1;

  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const plait_status status = listener < 0 || self->epoll < 0
                                  ? fail_with_errno(PLAIT_ERROR_SYSTEM)
                                  : connect_all(self, setup, listener, addresses);
  if (listener >= 0) close(listener);
  free(addresses);
  if (status == PLAIT_OK) {
    *transport = self;
  } else {
    plugin_close(self);
  }
  return status;
}

const plait_plugin* plait_plugin_entry(const plait_host* table) {
  static const plait_plugin plugin = {
      .struct_size = sizeof(plait_plugin),
      .abi_major = PLAIT_ABI_MAJOR,
      .abi_minor = PLAIT_ABI_MINOR,
      .name = "example",
      .version = "0.1.0",
      .wire_version = 1,
      .capabilities = PLAIT_CAPABILITY_TAGGED | PLAIT_CAPABILITY_ANY_SOURCE,
      .open = plugin_open,
      .close = plugin_close,
      .post = plugin_post,
      .progress = plugin_progress,
      .abort = plugin_abort,
      .arm = plugin_arm,
      .cancel = plugin_cancel,
  };
  host = table;
  return &plugin;
}
