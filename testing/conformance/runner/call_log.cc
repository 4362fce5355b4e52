#include "testing/conformance/runner/call_log.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "plait/plait.h"
#include "testing/conformance/spec.h"

namespace plait::conformance {
namespace {

constexpr const char* kCallLogVariable = "PLAIT_CONFORM_CALL_LOG";

// The build has the linker wrap each of these.
enum Function : uint8_t {
  kNone,
  kCreate,
  kSubgroup,
  kShrink,
  kJoin,
  kMerge,
  kAdmit,
  kDestroy,
  kRun,
  kPost,
  kBatch,
  kWait
};
constexpr std::array kFunctionNames{"",
                                    "plait_group_create",
                                    "plait_group_subgroup",
                                    "plait_group_shrink",
                                    "plait_group_join",
                                    "plait_group_merge",
                                    "plait_group_admit",
                                    "plait_group_destroy",
                                    "plait_group_run",
                                    "plait_group_post",
                                    "plait_group_post_batch",
                                    "plait_request_wait"};

struct ThreadsCall {
  Function inside;
  plait_op last;
  std::array<char, 32> plugin_function;  // Known only where the suite calls the plugin itself.
};

struct Log {
  uint64_t progress;
  uint64_t drawn_calls;
  int drawn_ranks;
  std::array<char, 512> drawn_text;
  std::array<ThreadsCall, 16> calls;  // Later threads go unrecorded.
};

Log unshared_log;
Log* own_log = &unshared_log;

ThreadsCall& OwnCall() {
  static std::atomic<size_t> threads = 0;
  thread_local const size_t number = threads++;
  thread_local ThreadsCall unshared{};
  return number < own_log->calls.size() ? own_log->calls[number] : unshared;
}

Log ReadLog(int file) {
  Log log{};
  return pread(file, &log, sizeof(log), 0) == sizeof(log) ? log : Log{};
}

class Inside {
 public:
  explicit Inside(Function function, const plait_op* op = nullptr)
      : outer_(std::exchange(OwnCall().inside, function)) {
    if (op != nullptr) OwnCall().last = *op;
  }
  ~Inside() { OwnCall().inside = outer_; }

 private:
  Function outer_;
};

// `op` is untrusted, since a faulty plugin may have overwritten the log.
std::string LastOperation(const plait_op& op) {
  const char* const kind = plait_name_format(PLAIT_KINDS, op.kind);
  const char* const type = plait_name_format(PLAIT_TYPES, op.type);
  if (kind == nullptr || type == nullptr) return "";
  const std::string data = " of " + std::to_string(op.count) + " " + type;
  return std::string(" (its last operation: ") + kind + (op.kind == PLAIT_BARRIER ? "" : data) +
         (IsP2p(op.kind) ? ", peer " + std::to_string(op.peer) : "") + ")";
}

}  // namespace

CallLog::CallLog(tools::Launch& launch) : file_(memfd_create("plait-calls", 0)) {
  if (file_ < 0 || ftruncate(file_, sizeof(Log)) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a rank's log of calls");
  }
  launch.environment[kCallLogVariable] = std::to_string(file_);
}

CallLog::~CallLog() { close(file_); }

std::string CallLog::Describe() const {
  const auto calls = ReadLog(file_).calls;
  std::string explanation;
  for (const ThreadsCall& call : calls) {
    if (const auto& name = call.plugin_function; name[0] != '\0') {
      explanation.append(explanation.empty() ? " in " : ", and in ").append("the plugin's ");
      explanation.append(name.begin(), std::ranges::find(name, '\0'));
      continue;
    }
    if (call.inside == kNone || call.inside >= kFunctionNames.size()) continue;
    explanation.append(explanation.empty() ? " in " : ", and in ")
        .append(kFunctionNames[call.inside]);
    explanation += LastOperation(call.last);
  }
  return explanation.empty() ? LastOperation(calls[0].last) : explanation;
}

uint64_t CallLog::Progress() const { return ReadLog(file_).progress; }

DrawnCall CallLog::LastDrawnCall() const {
  Log log = ReadLog(file_);
  log.drawn_text.back() = '\0';
  return {log.drawn_calls, log.drawn_text.data(), log.drawn_ranks};
}

void LogProgress() { ++std::atomic_ref(own_log->progress); }

void LogPluginCall(const char* function) {
  auto& name = OwnCall().plugin_function;
  name[std::string_view(function).copy(name.data(), name.size() - 1)] = '\0';
}

void LogDrawnCall(const std::string& text, int ranks) {
  own_log->drawn_text[text.copy(own_log->drawn_text.data(), own_log->drawn_text.size() - 1)] = '\0';
  own_log->drawn_ranks = ranks;
  ++own_log->drawn_calls;
  LogProgress();
}

void BeginLoggingCalls() {
  const char* const given = std::getenv(kCallLogVariable);
  if (given == nullptr) return;
  const int file = std::stoi(given);
  void* const mapped = mmap(nullptr, sizeof(Log), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped != MAP_FAILED) own_log = static_cast<Log*>(mapped);
  close(file);
  OwnCall();
}

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
#define LOGGED(name, parameters, arguments, ...)                       \
  extern "C" decltype(name) __real_##name;                             \
  extern "C" auto __wrap_##name parameters->decltype(name arguments) { \
    const Inside inside(__VA_ARGS__);                                  \
    return __real_##name arguments;                                    \
  }

using Config = const plait_group_config*;
LOGGED(plait_group_create, (Config config, plait_group** made), (config, made), kCreate)
LOGGED(plait_group_subgroup,
       (plait_group * group, const int32_t* ranks, int32_t size, Config config, plait_group** made),
       (group, ranks, size, config, made), kSubgroup)
LOGGED(plait_group_shrink, (plait_group * group, Config config, plait_group** made),
       (group, config, made), kShrink)
LOGGED(plait_group_join, (Config config, plait_group** made), (config, made), kJoin)
LOGGED(plait_group_merge, (plait_group * group, Config config, plait_group** made),
       (group, config, made), kMerge)
LOGGED(plait_group_admit, (plait_group * group, uint64_t timeout_ms, plait_group** made),
       (group, timeout_ms, made), kAdmit)
LOGGED(plait_group_destroy, (plait_group * group), (group), kDestroy)
LOGGED(plait_group_run, (plait_group * group, const plait_op* op, plait_result* result),
       (group, op, result), kRun, op)
LOGGED(plait_group_post, (plait_group * group, const plait_op* op, plait_request** request),
       (group, op, request), kPost, op)
LOGGED(plait_group_post_batch,
       (plait_group * group, const plait_op* const* ops, uint64_t count, plait_request** requests),
       (group, ops, count, requests), kBatch, count != 0 ? ops[count - 1] : nullptr)
LOGGED(plait_request_wait, (plait_request * request, plait_result* result), (request, result),
       kWait)
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)

}  // namespace plait::conformance
