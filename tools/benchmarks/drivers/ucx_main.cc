// The benchmark's round trip over bare UCP, between two ranks, in the plugin's error mode.
// tools/benchmarks/compare_engines runs it under `plait run`. Plait only exchanges the addresses.
#include <ucp/api/ucp.h>

#include <cstdio>
#include <cstdlib>

#include "plait/plait.hpp"
#include "tools/plait/bench/benchmark.h"

namespace {

void Check(ucs_status_t status) {
  if (status == UCS_OK) return;
  std::fprintf(stderr, "%s\n", ucs_status_string(status));
  std::exit(1);
}

class UcxLibrary final : public plait::bench::Library {
 public:
  UcxLibrary(int rank, plait::Store store) : Library(rank, 2) {
    const ucp_params_t features{.field_mask = UCP_PARAM_FIELD_FEATURES,
                                .features = UCP_FEATURE_TAG};
    ucp_context_h context = nullptr;
    Check(ucp_init(&features, nullptr, &context));
    const ucp_worker_params_t plain{};
    Check(ucp_worker_create(context, &plain, &worker_));
    ucp_address_t* own = nullptr;
    size_t bytes = 0;
    Check(ucp_worker_get_address(worker_, &own, &bytes));
    store.Set(std::to_string(rank), {reinterpret_cast<const char*>(own), bytes});
    store.Wait(std::to_string(1 - rank), std::chrono::minutes(1));
    const std::string theirs = store.Get(std::to_string(1 - rank)).value_or("");
    const ucp_ep_params_t peer{
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(theirs.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {[](void* /*self*/, ucp_ep_h /*endpoint*/, ucs_status_t /*status*/) {}}};
    Check(ucp_ep_create(worker_, &peer, &endpoint_));
  }

  void Run(plait_kind kind, const float* in, float* out, uint64_t count, int /*peer*/) override {
    if (kind == PLAIT_SEND) return Wait(Send(in, count * sizeof(float)));
    if (kind == PLAIT_RECV) return Wait(Receive(out, count * sizeof(float)));
    Max(0);
  }

  double Max(double value) override {
    double theirs = 0;
    void* const receive = Receive(&theirs, sizeof(theirs));
    Wait(Send(&value, sizeof(value)));
    Wait(receive);
    return std::max(value, theirs);
  }

 private:
  void* Send(const void* data, size_t bytes) {
    return ucp_tag_send_nbx(endpoint_, data, bytes, 0, &plain_);
  }
  void* Receive(void* data, size_t bytes) {
    return ucp_tag_recv_nbx(worker_, data, bytes, 0, ~ucp_tag_t{0}, &plain_);
  }
  void Wait(void* request) {
    if (!UCS_PTR_IS_PTR(request)) return Check(UCS_PTR_STATUS(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker_);
    Check(ucp_request_check_status(request));
    ucp_request_free(request);
  }

  ucp_request_param_t plain_{};
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) try {
  const plait::bench::Settings settings = plait::bench::PeerSettings({argv, argv + argc});
  const char* const url = std::getenv("UCP_STORE");
  const char* const rank = std::getenv("RANK");
  if (url == nullptr || rank == nullptr) return 2;
  UcxLibrary library(std::stoi(rank), plait::Store::Open(url));
  return RunBenchmark(library, settings) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
