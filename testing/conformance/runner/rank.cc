// One rank of one test.
#include <malloc.h>

#include <cstdio>
#include <utility>

#include "testing/conformance/exercise.h"
#include "testing/conformance/runner/call_log.h"
#include "testing/conformance/runner/inventory.h"
#include "testing/conformance/runner/protocol.h"
#include "testing/conformance/suite.h"
#include "tools/support/arguments.h"
#include "tools/support/backends.h"

namespace plait::conformance {
namespace {

// Set while an error is reported that another rank's failure would explain.
thread_local bool reporting_lost_peer = false;

// Prints each failure at once, in case the rank is about to crash or hang.
class FailurePrinter : public ::testing::EmptyTestEventListener {
 public:
  FailurePrinter(Store store, int rank) : store_(std::move(store)), rank_(rank) {}

 private:
  // GoogleTest calls this under its own lock.
  void OnTestPartResult(const ::testing::TestPartResult& part) override {
    if (part.passed()) return;
    std::printf("%s\n", part.message());
    std::fflush(stdout);
    if (std::exchange(has_failed_, true)) return;
    // A forked child cannot reach the store. That only affects the order in which failures are
    // shown.
    int64_t number = 0;
    plait_store_add(store_.get(), kFailureCountKey, 1, &number);
    const std::string failure = Encode(FirstFailure{number, reporting_lost_peer});
    plait_store_set(store_.get(), RankKey(kFailureKey, rank_).c_str(), failure.data(),
                    failure.size());
  }

  Store store_;
  int rank_;
  bool has_failed_ = false;
};

class Body : public ::testing::Test {
 public:
  Body(const Case& test, Rank& rank) : test_(test), rank_(rank) {}

  void TestBody() override {
    try {
      test_.body(rank_);
    } catch (const Error& error) {
      constexpr std::array kSymptoms{PLAIT_ERROR_PEER_LOST, PLAIT_ERROR_ABORTED,
                                     PLAIT_ERROR_TIMEOUT};
      reporting_lost_peer = std::ranges::count(kSymptoms, error.status()) != 0;
      ADD_FAILURE() << error.what();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    // GoogleTest's way to skip gives no reason, so a body that takes it has not finished.
    if (!IsSkipped()) rank_.ReportFinished();
  }

 private:
  const Case& test_;
  Rank& rank_;
};

// The values of the size options, resolved as the core does: the default, then PLAIT_OPTIONS, then
// the group's options.
std::vector<uint64_t> SizeOptions(const plait_backend_info& info, const std::string& options) {
  const char* const variable = std::getenv("PLAIT_OPTIONS");
  const std::string given =
      std::string("-,") + (variable != nullptr ? variable : "") + "," + options;
  std::vector<uint64_t> sizes;
  for (const plait_option* const* option = info.options; *option != nullptr; ++option) {
    if ((*option)->type != PLAIT_OPTION_SIZE) continue;
    std::string value = (*option)->default_value;
    for (const std::string& setting : tools::ParseList("options", given)) {
      const size_t equals = setting.find('=');
      if (tools::Fold(setting.substr(0, equals)) == tools::Fold((*option)->name)) {
        value = setting.substr(equals + 1);
      }
    }
    uint64_t bytes = 0;
    if (plait_size_parse(value.c_str(), &bytes) == PLAIT_OK && bytes != 0) sizes.push_back(bytes);
  }
  return sizes;
}

// Also makes a group of one, so that bad options are found before any test.
Description Describe(const Assignment& assignment, Rank& rank) {
  const plait_backend_info info = tools::DescribeBackend(assignment.backend);
  rank.world();
  Description description{info.name, info.version, info.path, info.capabilities, info.native_kinds};
  description.sha256 = HashOfFile(info.path);
  description.abi = std::to_string(info.abi_major) + "." + std::to_string(info.abi_minor);
  description.wire_version = info.wire_version;
  description.size_options = SizeOptions(info, assignment.options);
  const plait_memory_provider* const provider =
      tools::FindProvider(assignment.backend, assignment.provider);
  if (provider == nullptr) return description;
  description.devices = tools::DescribeDevices(*provider);
  description.device_count = tools::CountDevices(*provider);
  if (description.name == "auto") {
    const plait_backend_info owner = tools::DescribeBackend(assignment.provider);
    if ((owner.capabilities & PLAIT_CAPABILITY_ON_DEVICE) != 0) {
      description.capabilities = owner.capabilities;
      description.native_kinds = owner.native_kinds;
    }
  }
  if ((description.capabilities & (PLAIT_CAPABILITY_ON_DEVICE | PLAIT_CAPABILITY_TAGGED)) == 0) {
    throw Error(PLAIT_ERROR_UNSUPPORTED, "to stage device memory takes the tagged capability");
  }
  return description;
}

int DescribeBackend(const Assignment& assignment, Store store, Rank& rank) {
  try {
    const Description description = Describe(assignment, rank);
    store.Set(kDescriptionKey, Encode(description));
    rank.ReportFinished();
    return 0;
  } catch (const Error& error) {
    std::printf("%s", error.what());
    return 1;
  }
}

}  // namespace

int RankMain(const std::string& url, int number, int order_number) {
  BeginLoggingCalls();
  BeginWatchingVariables();
  const Store root = Store::Open(url);
  Store store = root.Prefix(AssignmentPrefix(order_number));
  const auto assignment = Decode<Assignment>(store.Get(kAssignmentKey).value_or(""));
  data_seed = assignment.campaign.seed;
  // Keeps freed test buffers, or faulting fresh pages in would take most of the suite's time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // Shorter than the supervisor's timeout, so that Plait's own error about a hang comes first.
  const std::chrono::milliseconds timeout(assignment.timeout_seconds * 750);
  std::string options = assignment.options;
  const auto test = std::ranges::find(Cases(), assignment.test, &Case::name);
  const Traits traits = test != Cases().end() ? test->traits : Traits();
  if (traits.before_loading != nullptr) {
    traits.before_loading(number, static_cast<int>(assignment.slots.size()));
  }
  if (!assignment.devices.empty() && !traits.drives_plugin) {
    // Never freed, since a test may exit with operations still on its streams.
    accelerator = new tools::Accelerator(
        tools::FindProvider(assignment.backend, assignment.provider), assignment.devices[number]);
    options += ",device=" + std::to_string(accelerator->device());
  }
  Rank rank(std::move(store),
            {.backend = assignment.backend,
             .options = options,
             .timeout = timeout,
             .rank = number,
             .size = static_cast<int>(assignment.slots.size())},
            assignment);
  if (assignment.test == kDescribeTest) {
    return DescribeBackend(assignment, root.Prefix(AssignmentPrefix(order_number)), rank);
  }

  ::testing::InitGoogleTest();
  auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new FailurePrinter(root.Prefix(AssignmentPrefix(order_number)), number));
  ::testing::RegisterTest(test->requirement.c_str(), test->name.c_str(), nullptr, nullptr, __FILE__,
                          __LINE__, [&]() -> ::testing::Test* { return new Body(*test, rank); });
  return RUN_ALL_TESTS();
}

}  // namespace plait::conformance
