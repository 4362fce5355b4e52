// Each rank notes its calls of Plait in memory that its supervisor shares. So a crash or a hang can
// be traced to a call, with no signal handler in the process that is under test.
#pragma once

#include <string>

#include "testing/conformance/runner/protocol.h"
#include "tools/support/child.h"

namespace plait::conformance {

class CallLog {
 public:
  // For the rank that `launch` will start.
  explicit CallLog(tools::Launch& launch);
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog();

  // " in plait_group_run (its last operation: gather of 17 float32, peer 1)", or the like.
  std::string Describe() const;
  // Grows while the rank makes progress.
  uint64_t Progress() const;
  DrawnCall LastDrawnCall() const;

 private:
  int file_;
};

// In the rank, before any thread starts.
void BeginLoggingCalls();
void LogProgress();
void LogPluginCall(const char* function);
void LogDrawnCall(const std::string& text, int ranks);

}  // namespace plait::conformance
