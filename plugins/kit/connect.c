/* Connects every pair of ranks. Each rank listens, calls the ranks below it, and answers those
 * above. A caller proves that it is in the group with the token that the listener gave to
 * allgather.
 */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "group.h"

enum { TOKEN_BYTES = 16, MAX_STRANGERS = 64, CHECK_EVERY_MS = 5 };

typedef struct Endpoint {
  plait_kit_address address;
  unsigned char token[TOKEN_BYTES];
} Endpoint;

typedef struct Hello {
  unsigned char token[TOKEN_BYTES];
  int32_t rank;
} Hello;

/* A connection whose hello has not all come. */
typedef struct Caller {
  plait_kit_stream stream;
  Hello hello;
  size_t hello_bytes;
} Caller;

typedef struct Connector {
  const plait_host* host;
  const plait_kit_backend* backend;
  const plait_setup* setup;
  plait_kit_stream listener;
  Endpoint own;
  Endpoint* endpoints; /* By rank, as are `streams`. */
  int32_t endpoint_count;
  plait_kit_stream* streams;
  int32_t unanswered; /* Ranks that have yet to call. */
  Caller* callers;    /* Oldest first. */
  int32_t caller_count;
  struct pollfd* polled; /* The callers, then the listener. */
} Connector;

static void collect_endpoint(void* context, const void* data, uint64_t bytes) {
  Connector* self = context;
  Endpoint* endpoint = &self->endpoints[self->endpoint_count++];
  if (bytes == sizeof(Endpoint)) memcpy(endpoint, data, bytes);
}

static plait_status fail_for_want_of_ports(const Connector* self) {
  return self->host->fail(PLAIT_ERROR_LIMIT,
                          "the host is out of ports; widen net.ipv4.ip_local_port_range");
}

static plait_status start_listening(Connector* self) {
  Endpoint* own = &self->own;
  own->address.bytes = sizeof(own->address.data);
  if (getrandom(own->token, TOKEN_BYTES, 0) != TOKEN_BYTES ||
      self->backend->listen(self->setup, &self->listener, &own->address) != 0) {
    if (errno == EADDRINUSE) return fail_for_want_of_ports(self);
    return kit_fail_with_errno(self->host, PLAIT_ERROR_SYSTEM, "listen");
  }
  return self->setup->allgather(self->setup, own, sizeof(*own), collect_endpoint, self);
}

/* ---- Calling --------------------------------------------------------------------------------- */

/* Follows a failed step: waits a little if it may be tried again, and otherwise says why not. */
static plait_status pause_or_fail(Connector* self, const plait_kit_stream* stream) {
  if (errno == EADDRNOTAVAIL) return fail_for_want_of_ports(self);
  if (!should_retry(errno)) {
    return kit_fail_with_errno(self->host, PLAIT_ERROR_PEER_LOST, "connect to another rank");
  }
  poll(&(struct pollfd){.fd = stream->descriptor, .events = POLLOUT}, 1, CHECK_EVERY_MS);
  return self->setup->check(self->setup);
}

static plait_status call_rank(Connector* self, int32_t rank) {
  plait_kit_stream* stream = &self->streams[rank];
  plait_status status = PLAIT_OK;
  while (status == PLAIT_OK &&
         self->backend->connect(&self->endpoints[rank].address, stream) != 0) {
    kit_close_stream(self->backend, stream);
    status = pause_or_fail(self, stream);
  }
  Hello hello = {.rank = self->setup->rank};
  memcpy(hello.token, self->endpoints[rank].token, TOKEN_BYTES);
  for (size_t done = 0; status == PLAIT_OK && done < sizeof(hello);) {
    struct iovec rest = {(char*)&hello + done, sizeof(hello) - done};
    const ssize_t written = self->backend->write(stream, &rest, 1);
    if (written == 0) errno = EAGAIN;
    if (written > 0) {
      done += (size_t)written;
    } else {
      status = pause_or_fail(self, stream);
    }
  }
  return status;
}

/* ---- Answering ------------------------------------------------------------------------------- */

static void drop_caller(Connector* self, int32_t index) {
  Caller* caller = &self->callers[index];
  kit_close_stream(self->backend, &caller->stream);
  memmove(caller, caller + 1, (size_t)(--self->caller_count - index) * sizeof(Caller));
}

static bool is_awaited(const Connector* self, const Hello* hello) {
  unsigned char difference = 0; /* In constant time, so that the token cannot be found bytewise. */
  for (int i = 0; i < TOKEN_BYTES; ++i) difference |= hello->token[i] ^ self->own.token[i];
  if (difference || hello->rank <= self->setup->rank || hello->rank >= self->setup->size) {
    return false;
  }
  return !is_open(&self->streams[hello->rank]);
}

static void hear_caller(Connector* self, int32_t index) {
  Caller* caller = &self->callers[index];
  struct iovec rest = {(char*)&caller->hello + caller->hello_bytes,
                       sizeof(Hello) - caller->hello_bytes};
  const ssize_t got = self->backend->read(&caller->stream, &rest, 1);
  if (got < 0 && should_retry(errno)) return;
  if (got > 0) {
    caller->hello_bytes += (size_t)got;
    if (caller->hello_bytes < sizeof(Hello)) return;
    if (is_awaited(self, &caller->hello)) {
      self->streams[caller->hello.rank] = caller->stream;
      caller->stream = NO_STREAM;
      --self->unanswered;
    }
  }
  drop_caller(self, index);
}

/* Silent strangers make way, oldest first, when there are too many or descriptors run out. */
static plait_status accept_caller(Connector* self) {
  Caller caller = {.stream = NO_STREAM};
  if (self->backend->accept(&self->listener, &caller.stream) == 0) {
    if (self->caller_count >= self->unanswered + MAX_STRANGERS) drop_caller(self, 0);
    self->callers[self->caller_count++] = caller;
    return PLAIT_OK;
  }
  kit_close_stream(self->backend, &caller.stream);
  if ((errno == EMFILE || errno == ENFILE) && self->caller_count >= self->unanswered) {
    drop_caller(self, 0);
  } else if (!should_retry(errno) && errno != ECONNABORTED) {
    return kit_fail_with_errno(self->host, PLAIT_ERROR_SYSTEM, "accept a connection");
  }
  return PLAIT_OK;
}

static bool may_have_input(const struct pollfd* polled) {
  return polled->fd < 0 || polled->revents;
}

static plait_status answer_callers(Connector* self) {
  const int32_t count = self->caller_count;
  for (int32_t i = 0; i <= count; ++i) {
    const plait_kit_stream* stream = i < count ? &self->callers[i].stream : &self->listener;
    self->polled[i] = (struct pollfd){.fd = stream->descriptor, .events = POLLIN};
  }
  poll(self->polled, (nfds_t)count + 1, CHECK_EVERY_MS);
  for (int32_t i = count; i-- > 0;) {
    if (may_have_input(&self->polled[i])) hear_caller(self, i);
  }
  if (self->unanswered == 0) return PLAIT_OK;
  const plait_status status = may_have_input(&self->polled[count]) ? accept_caller(self) : PLAIT_OK;
  return status == PLAIT_OK ? self->setup->check(self->setup) : status;
}

static plait_status connect_ranks(Connector* self) {
  const plait_setup* setup = self->setup;
  plait_status status = start_listening(self);
  for (int32_t rank = 0; status == PLAIT_OK && rank < setup->rank; ++rank) {
    status = call_rank(self, rank);
  }
  while (status == PLAIT_OK && self->unanswered > 0) status = answer_callers(self);

  kit_close_stream(self->backend, &self->listener);
  while (self->caller_count > 0) drop_caller(self, self->caller_count - 1);
  for (int32_t rank = 0; status != PLAIT_OK && rank < setup->size; ++rank) {
    kit_close_stream(self->backend, &self->streams[rank]);
  }
  return status;
}

plait_status plait_kit_connect(const plait_host* host, const plait_kit_backend* backend,
                               const plait_setup* setup, plait_kit_stream* streams) {
  const size_t size = (size_t)setup->size;
  for (size_t rank = 0; rank < size; ++rank) streams[rank] = NO_STREAM;
  Connector self = {.host = host,
                    .backend = backend,
                    .setup = setup,
                    .listener = NO_STREAM,
                    .endpoints = calloc(size, sizeof(Endpoint)),
                    .streams = streams,
                    .unanswered = setup->size - 1 - setup->rank,
                    .callers = calloc(size + MAX_STRANGERS, sizeof(Caller)),
                    .polled = calloc(size + MAX_STRANGERS, sizeof(struct pollfd))};
  const plait_status status = self.endpoints && self.callers && self.polled
                                  ? connect_ranks(&self)
                                  : host->fail(PLAIT_ERROR_LIMIT, "out of memory");
  free(self.endpoints);
  free(self.callers);
  free(self.polled);
  return status;
}

plait_status plait_kit_open(const plait_host* host, const plait_kit_backend* backend,
                            const plait_setup* setup, plait_transport** transport) {
  plait_kit_stream* streams = calloc((size_t)setup->size, sizeof(plait_kit_stream));
  if (!streams) return host->fail(PLAIT_ERROR_LIMIT, "out of memory");
  plait_status status = plait_kit_connect(host, backend, setup, streams);
  if (status == PLAIT_OK) {
    status = plait_kit_adopt(host, backend, setup->rank, setup->size, streams, transport);
  }
  free(streams);
  return status;
}
