#include "testing/conformance/suite.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "testing/conformance/generator/spec_text.h"
#include "testing/conformance/runner/call_log.h"
#include "testing/conformance/runner/inventory.h"
#include "testing/conformance/runner/protocol.h"

namespace plait::conformance {
namespace {

constexpr auto kWatchedAspects =
    std::to_array<std::pair<Aspect, const char*>>({{kSignals, "GRP-10"},
                                                   {kFloatControl, "PRC-1"},
                                                   {kKernelSettings, "PRC-2"},
                                                   {kLibrarySettings, "PRC-3"}});

}  // namespace

Rank::Rank(Store store, GroupConfig config, const Assignment& assignment)
    : store_(std::move(store)), config_(std::move(config)), assignment_(assignment) {
  config_.store = &store_;
}

const std::string& Rank::first_host() const { return assignment_.first_host; }
const std::string& Rank::plugin_path() const { return assignment_.plugin_paths.at(number()); }

std::optional<int> Rank::device() const {
  return assignment_.devices.empty() ? std::nullopt : std::optional(assignment_.devices[number()]);
}

const Campaign& Rank::campaign() const { return assignment_.campaign; }
int Rank::group() const { return assignment_.group; }
Spec Rank::only_case() const { return ParseSpec(assignment_.only_case); }

std::chrono::duration<double> Rank::soak_time() const {
  return std::chrono::duration<double>(60 * assignment_.soak_minutes) / campaign().groups.size();
}

void Rank::ForgetCall() { LogDrawnCall("", 0); }
void Rank::NoteBrokenRequirement(const char* requirement) {
  SetKey(RankKey(kBrokenKey, number()), requirement);
}
void Rank::NoteProgress() { LogProgress(); }
void Rank::NoteCall(const Spec& spec, int ranks) { LogDrawnCall(FormatSpec(spec), ranks); }
void Rank::NotePluginCall(const char* function) { LogPluginCall(function); }

void Rank::WatchProcess() {
  if (!watched_.empty()) return;
  for (const auto& [aspect, requirement] : kWatchedAspects) watched_.push_back(Observe(aspect, {}));
}

::testing::AssertionResult Rank::ProcessIsUnchanged() {
  for (size_t i = 0; i < watched_.size(); ++i) {
    const std::string changes = Changes(watched_[i], Observe(kWatchedAspects[i].first, {}));
    if (changes.empty()) continue;
    ForgetCall();
    NoteBrokenRequirement(kWatchedAspects[i].second);
    return ::testing::AssertionFailure() << "this test's calls changed the process:\n" << changes;
  }
  return ::testing::AssertionSuccess();
}

const Group& Rank::world() {
  if (world_) return *world_;
  const auto start = std::chrono::steady_clock::now();
  world_ = Group::Create(config_);
  creation_time_ = std::chrono::steady_clock::now() - start;
  WatchProcess();
  return *world_;
}

std::chrono::milliseconds Rank::ShortTimeout() {
  world();
  return 1s + std::chrono::ceil<std::chrono::milliseconds>(5 * creation_time_);
}

void Rank::SetKey(const std::string& key, const std::string& value) { store_.Set(key, value); }

std::string Rank::WaitForKey(const std::string& key) {
  const plait_status status = plait_store_wait(store_.get(), key.c_str(), config_.timeout.count());
  if (status == PLAIT_ERROR_TIMEOUT) {
    throw Error(status, "another rank never reached the next step of the test (" + key + ")");
  }
  Check(status);
  return store_.Get(key).value_or("");
}

bool Rank::HasKey(const std::string& key) { return store_.Get(key).has_value(); }

std::string Rank::TakeKey(const std::string& key) {
  std::string value = WaitForKey(key);
  store_.Remove(key);
  return value;
}

void Rank::StoreBarrier(const std::string& name) {
  if (store_.Add("arrivals " + name, 1) == size()) SetKey("met " + name);
  WaitForKey("met " + name);
}

void Rank::Skip(const std::string& reason) { SetKey(RankKey(kSkipKey, number()), reason); }

void Rank::ReportFinished() {
  if (!::testing::Test::HasFailure()) {
    EXPECT_TRUE(ProcessIsUnchanged());
  }
  SetKey(RankKey(kInventoryKey, number()), Encode(TakeInventory()));
  if (!::testing::Test::HasFailure()) SetKey(RankKey(kVerdictKey, number()), kFinished);
}

void Rank::Die() {
  if (!::testing::Test::HasFailure()) SetKey(RankKey(kVerdictKey, number()), kDying);
  std::raise(SIGKILL);
  std::abort();
}

void Rank::Exit() {
  ReportFinished();
  std::exit(0);
}

void Rank::Stop() { std::raise(SIGSTOP); }

void Rank::Resume(int rank) { SetKey(RankKey(kResumeKey, rank)); }

std::vector<Case>& Cases() {
  static std::vector<Case> cases;
  return cases;
}

bool RegisterCase(const char* requirement, const char* name, Traits traits,
                  void (*body)(Rank&)) noexcept {
  std::string id = requirement;
  std::ranges::replace(id, '_', '-');
  Cases().push_back({id, name, traits, body});
  return true;
}

}  // namespace plait::conformance
