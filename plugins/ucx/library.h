// UCP's functions. The plugin loads the library itself, since linking it would let it take over the
// process's signals before anything could object.
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include <string>

#include "plait/error.hpp"

namespace plait::ucx {

#define PLAIT_UCP_FUNCTIONS(F)  \
  F(ucp_config_modify)          \
  F(ucp_config_read)            \
  F(ucp_config_release)         \
  F(ucp_context_print_info)     \
  F(ucp_cleanup)                \
  F(ucp_dt_create_generic)      \
  F(ucp_ep_close_nbx)           \
  F(ucp_ep_create)              \
  F(ucp_ep_flush_nbx)           \
  F(ucp_get_version)            \
  F(ucp_init_version)           \
  F(ucp_request_cancel)         \
  F(ucp_request_check_status)   \
  F(ucp_request_free)           \
  F(ucp_tag_recv_nbx)           \
  F(ucp_tag_send_nbx)           \
  F(ucp_worker_arm)             \
  F(ucp_worker_create)          \
  F(ucp_worker_destroy)         \
  F(ucp_worker_get_address)     \
  F(ucp_worker_get_efd)         \
  F(ucp_worker_progress)        \
  F(ucp_worker_query)           \
  F(ucp_worker_release_address) \
  F(ucs_log_push_handler)       \
  F(ucs_status_string)

// The plugin uses nothing of UCX after 1.13, whichever version's headers it is built with.
constexpr unsigned kOldestMinor = 13;

struct Library {
  unsigned minor_version;
  bool is_bundled;
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a name.
#define PLAIT_DECLARE(name) decltype(&::name) name;
  PLAIT_UCP_FUNCTIONS(PLAIT_DECLARE)
#undef PLAIT_DECLARE
};

constexpr ucp_request_param_t kPlain{};

// Valid once LoadLibrary has returned.
inline Library lib{};

// Thread-safe. Throws if UCX is missing or too old.
void LoadLibrary();

// While a LogCapture lives, UCX's errors and warnings on this thread become debug messages, and
// Explain quotes the first. They come whenever a peer has gone, which the core explains better.
class LogCapture {
 public:
  LogCapture();
  LogCapture(const LogCapture&) = delete;
  LogCapture& operator=(const LogCapture&) = delete;
  ~LogCapture();

  // Throws if UCX has said that it ran out of something, which it may report in no other way.
  void CheckShortage() const {
    if (!shortage_.empty()) throw Error(PLAIT_ERROR_LIMIT, shortage_);
  }
  void Note(const std::string& error);

 private:
  friend Error Explain(ucs_status_t status, const char* what);

  LogCapture* outer_;
  std::string first_error_;
  std::string shortage_;
};

// PLAIT_ERROR_LIMIT if something ran out, and otherwise PLAIT_ERROR_SYSTEM.
Error Explain(ucs_status_t status, const char* what);

inline void Check(ucs_status_t status, const char* what) {
  if (status != UCS_OK) throw Explain(status, what);
}

}  // namespace plait::ucx
