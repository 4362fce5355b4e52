// How the processes of a run talk. The coordinator serves a store. It starts the supervisors,
// unless a launcher has. For each test it posts an assignment. Each supervisor that the assignment
// names then starts a fresh rank, and posts a result. Only ranks load the plugin, so nothing of it
// exists before a fork.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "testing/conformance/generator/campaign.h"

namespace plait::conformance {

// The first argument of a supervisor and of a rank. Then come the store's address, the process's
// own number, and last the number of supervisors or of the rank's assignment.
constexpr const char* kSupervisorMode = "--be-supervisor";
constexpr const char* kRankMode = "--be-rank";

// Keys with a supervisor's number after them.
constexpr const char* kArrivalKey = "arrival";
constexpr const char* kLeftKey = "left";

// Keys under an assignment's prefix.
constexpr const char* kAssignmentKey = "order";
constexpr const char* kDescriptionKey = "description";
constexpr const char* kFailedKey = "failed";
constexpr const char* kFailureCountKey = "failures";
// These have a rank's number after them.
constexpr const char* kVerdictKey = "verdict";
constexpr const char* kResultKey = "result";
constexpr const char* kStoppedKey = "stopped";
constexpr const char* kResumeKey = "resume";
constexpr const char* kBrokenKey = "broken";
constexpr const char* kProgressKey = "progress";
constexpr const char* kFailureKey = "failure";
constexpr const char* kSkipKey = "skip";
constexpr const char* kInventoryKey = "inventory";

// A rank's verdicts.
constexpr const char* kFinished = "finished";
constexpr const char* kDying = "dying";

// The problem of a rank that failed a check, and ended in good order.
constexpr const char* kFailed = "failed";

// A pseudo-test, in which a rank only describes the backend.
constexpr const char* kDescribeTest = "describe";

inline std::string AssignmentPrefix(int assignment) {
  return "order " + std::to_string(assignment);
}
inline std::string RankKey(const char* key, int rank) { return key + (" " + std::to_string(rank)); }

struct Arrival {
  std::string identity;
  std::string host_name;
  std::string hardware;
  int size;
};

struct Assignment {
  std::string test;        // Empty tells the supervisors to end.
  std::vector<int> slots;  // Each rank's supervisor.
  std::string first_host;  // Where the ranks can reach rank 0, as a URL has it.
  std::string backend;
  std::string options;
  std::string provider;      // The backend whose devices to use, if not the one under test.
  std::vector<int> devices;  // Each rank's; empty for host memory.
  Campaign campaign;
  int group;              // An index into Campaign::groups.
  std::string only_case;  // As --case takes it.
  double soak_minutes;
  int64_t timeout_seconds;  // Without progress.
  // The pool adds these, once it has described the backend.
  std::string backend_name;
  std::vector<std::string> plugin_paths;  // Each rank's.
};

// The last drawn call that a rank began.
struct DrawnCall {
  uint64_t number;   // The rank's count of them; 0 if there was none.
  std::string text;  // As --case takes it.
  int ranks;
};

// A rank's first failed check.
struct FirstFailure {
  int64_t number;  // 1 for the first rank to have one; 0 if this rank had none.
  bool lost_peer;  // It was an error that another rank's failure would explain.
};

struct Library {
  std::string build_id;
  std::string sha256;  // Only if there is no build id.
};

struct Inventory {
  std::map<std::string, Library> libraries;  // By path.
  std::map<std::string, std::string> variables;
};

struct Result {
  std::string problem;  // Empty if the rank passed.
  bool bystander;       // It was ended because another rank failed.
  std::string output;
  bool hung;
  DrawnCall call;
  std::string broken_requirement;  // Set if it is not the test's own requirement.
  int signal;                      // The signal that killed the rank, or 0.
  FirstFailure failure;
  std::string skipped;      // The reason, if the test skipped itself.
  Inventory new_inventory;  // What this supervisor has not reported before.
};

struct Description {
  std::string name;
  std::string version;
  std::string path;
  uint64_t capabilities;
  uint64_t native_kinds;
  std::string devices;  // Empty for host memory.
  int device_count;
  std::string sha256;  // Of the file.
  std::string abi;
  uint32_t wire_version;
  std::vector<uint64_t> size_options;  // Their values in this run.
};

std::string Encode(const Arrival& arrival);
std::string Encode(const Assignment& assignment);
std::string Encode(const Result& result);
std::string Encode(const FirstFailure& failure);
std::string Encode(const Inventory& inventory);
std::string Encode(const Description& description);
template <typename T>
T Decode(const std::string& text);

int SupervisorMain(const std::string& url, int slot, int slots);
int RankMain(const std::string& url, int rank, int assignment);

}  // namespace plait::conformance
