// One rank of one test.
#include <malloc.h>

#include <cstdio>
#include <fstream>

#include <sodium.h>

#include "testing/conformance/exercise.h"
#include "testing/conformance/runner/call_log.h"
#include "testing/conformance/runner/protocol.h"
#include "testing/conformance/suite.h"
#include "tools/cli/arguments.h"
#include "tools/cli/backends.h"

namespace plait::conformance {
namespace {

// At once, in case the rank is about to crash or hang.
class FailurePrinter : public ::testing::EmptyTestEventListener {
  void OnTestPartResult(const ::testing::TestPartResult& part) override {
    if (part.passed()) return;
    if (part.file_name() != nullptr) std::printf("%s:%d: ", part.file_name(), part.line_number());
    constexpr std::string_view kBare = "Failed\n";
    const bool has_prefix = std::string_view(part.message()).starts_with(kBare);
    std::printf("%s\n", part.message() + (has_prefix ? kBare.size() : 0));
    std::fflush(stdout);
  }
};

class Body : public ::testing::Test {
 public:
  Body(const Case& test, Rank& rank) : test_(test), rank_(rank) {}

  void TestBody() override {
    try {
      test_.body(rank_);
    } catch (const Error& error) {
      ADD_FAILURE_AT(nullptr, 0) << error.what();
      return;
    }
    // Only the coordinator may skip, so a body that skips itself has not finished.
    if (!IsSkipped()) rank_.ReportFinished();
  }

 private:
  const Case& test_;
  Rank& rank_;
};

std::string HashOfFile(const std::string& path) {
  std::ifstream file(path);
  crypto_hash_sha256_state state;
  crypto_hash_sha256_init(&state);
  for (std::array<char, 65536> part; file.read(part.data(), part.size()).gcount() > 0;) {
    crypto_hash_sha256_update(&state, reinterpret_cast<const uint8_t*>(part.data()), file.gcount());
  }
  if (!file.eof()) return "";
  std::array<uint8_t, crypto_hash_sha256_BYTES> hash{};
  std::array<char, 2 * crypto_hash_sha256_BYTES + 1> text{};
  crypto_hash_sha256_final(&state, hash.data());
  return sodium_bin2hex(text.data(), text.size(), hash.data(), hash.size());
}

// As the core settles them: the default, then PLAIT_OPTIONS, then the group's options.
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
Description Describe(const Order& order, Rank& rank) {
  const plait_backend_info info = tools::DescribeBackend(order.backend);
  rank.world();
  Description description{info.name, info.version, info.path, info.capabilities, info.native_kinds};
  description.sha256 = HashOfFile(info.path);
  description.abi = std::to_string(info.abi_major) + "." + std::to_string(info.abi_minor);
  description.wire_version = info.wire_version;
  description.size_options = SizeOptions(info, order.options);
  const plait_memory_provider* const provider = tools::FindProvider(order.backend, order.provider);
  if (provider == nullptr) return description;
  description.devices = tools::DescribeDevices(*provider);
  description.device_count = tools::CountDevices(*provider);
  if (description.name == "auto") {
    const plait_backend_info owner = tools::DescribeBackend(order.provider);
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

int DescribeBackend(const Order& order, Store store, Rank& rank) {
  try {
    const Description description = Describe(order, rank);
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
  const Store root = Store::Open(url);
  Store store = root.Prefix(OrderPrefix(order_number));
  const auto order = Decode<Order>(store.Get(kOrderKey).value_or(""));
  data_seed = order.campaign.seed;
  // Keeps freed test buffers, or faulting fresh pages in would take most of the suite's time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // Shorter than the supervisor's, so that Plait's own account of a hang comes first.
  const std::chrono::milliseconds timeout(order.timeout_seconds * 750);
  std::string options = order.options;
  for (const Case& test : Cases()) {
    if (test.name != order.test || test.traits.before_loading == nullptr) continue;
    test.traits.before_loading(number, static_cast<int>(order.seats.size()));
  }
  if (!order.devices.empty()) {
    // For the life of the process, since a test may exit with operations on its streams.
    accelerator = new tools::Accelerator(tools::FindProvider(order.backend, order.provider),
                                         order.devices[number]);
    options += ",device=" + std::to_string(accelerator->device());
  }
  Rank rank(std::move(store),
            {.backend = order.backend,
             .options = options,
             .timeout = timeout,
             .rank = number,
             .size = static_cast<int>(order.seats.size())},
            order);
  if (order.test == kDescribeTest) {
    return DescribeBackend(order, root.Prefix(OrderPrefix(order_number)), rank);
  }

  ::testing::InitGoogleTest();
  auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new FailurePrinter);
  for (const Case& test : Cases()) {
    if (test.name != order.test) continue;
    ::testing::RegisterTest(test.requirement.c_str(), test.name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [&]() -> ::testing::Test* { return new Body(test, rank); });
  }
  return RUN_ALL_TESTS();
}

}  // namespace plait::conformance
