#include "testing/conformance/contract/driver.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

#include "plait/mutex.hpp"

namespace plait::conformance {
namespace {

using Clock = std::chrono::steady_clock;

// Fills scratch space, its guard bytes, and every buffer that the plugin has handed back.
constexpr std::byte kJunk{0xa5};

// The call of the plugin that this thread is in.
struct Caller {
  const Driver* driver;
  const char* function;
  bool may_complete;
};

thread_local Caller caller{};

// A faulty plugin may complete a task on any thread, and after the test has ended.
struct PostedTasks {
  Mutex mutex;
  std::map<const plait_task*, Task*> by_view PLAIT_GUARDED_BY(mutex);
  std::vector<std::shared_ptr<void>> abandoned PLAIT_GUARDED_BY(mutex);
};

PostedTasks& Posted() {
  static auto* const posted = new PostedTasks;
  return *posted;
}

template <typename T>
bool SameBytes(const T& left, const T& right) {
  return std::ranges::equal(std::as_bytes(std::span(&left, 1)),
                            std::as_bytes(std::span(&right, 1)));
}

bool IsJunk(std::span<const std::byte> bytes) {
  return std::ranges::count(bytes, kJunk) == std::ssize(bytes);
}

// The data must be there on completion, and from then on the buffer is the application's again.
void CheckAndReuseBuffer(Task& task) {
  const bool fits = task.outcome.bytes <= task.message.buffer().count();
  const bool filled = task.view.kind == PLAIT_RECV && task.outcome.status == PLAIT_OK && fits;
  const auto data = filled                         ? task.message.Verify(task.outcome.bytes)
                    : task.view.kind == PLAIT_SEND ? task.message.Verify()
                                                   : task.message.buffer().GuardsIntact();
  if (!data) task.wrong_data = data.message();
  task.message.buffer().Fill(kJunk);
}

void ReadOutcome(Task& task, const plait_outcome* given) {
  plait_outcome& outcome = task.outcome;
  outcome = {.peer = task.view.peer, .bytes = task.message.buffer().count()};
  if (given == nullptr) return;
  ASSERT_GE(given->struct_size, sizeof(plait_outcome))
      << "the outcome of " << task.Describe() << " has the wrong struct_size";
  outcome = {.status = given->status, .peer = given->peer, .bytes = given->bytes};
  const bool known = plait_name_format(PLAIT_STATUSES, outcome.status) != nullptr;
  EXPECT_TRUE(known && outcome.status != PLAIT_PENDING)
      << task.Describe() << " was completed with " << StatusName(outcome.status);
  if (outcome.status != PLAIT_OK && given->message != nullptr) task.reason = given->message;
  if (outcome.status == PLAIT_ERROR_MISMATCH && given->peer_fingerprint != nullptr) {
    task.peer_fingerprint = *given->peer_fingerprint;
  }
}

}  // namespace

Task::Task(Driver& driver, plait_kind kind, int peer, Message message)
    : driver(driver), peer(peer), message(std::move(message)) {
  const Op placed = Placed(Op(kind));
  std::byte* const data = this->message.buffer().data();
  view = {.struct_size = sizeof(plait_task),
          .kind = kind,
          .input = kind == PLAIT_RECV ? nullptr : data,
          .output = kind == PLAIT_SEND ? nullptr : data,
          .count = this->message.buffer().count(),
          .peer = peer,
          .scale = 1,
          .provider = placed.provider,
          .stream = placed.stream,
          .device = placed.device,
          .element_bytes = 1};
}

std::string Task::Describe() const {
  const std::string bytes = " of " + std::to_string(message.buffer().count()) + " bytes";
  if (view.kind == PLAIT_SEND) return "a send" + bytes + " to " + Named(peer);
  if (view.kind != PLAIT_RECV)
    return std::string("the ") + plait_name_format(PLAIT_KINDS, view.kind);
  return "a receive" + bytes + " from " + (view.peer < 0 ? "any source" : Named(peer));
}

::testing::AssertionResult Task::EndedWith(plait_status expected) const {
  if (!pending && outcome.status == expected) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << Describe() << " should have ended with " << StatusName(expected) << ", but "
         << (pending ? "is pending" : "ended with " + StatusName(outcome.status))
         << (reason.empty() ? "" : ": " + reason);
}

::testing::AssertionResult Task::Succeeded(std::optional<uint64_t> sent_bytes) const {
  if (auto ended = EndedWith(PLAIT_OK); !ended) return ended;
  const uint64_t bytes = sent_bytes.value_or(message.buffer().count());
  if (view.kind == PLAIT_RECV && (outcome.peer != peer || outcome.bytes != bytes)) {
    return ::testing::AssertionFailure()
           << "the outcome of " << Describe() << " has " << outcome.bytes << " bytes from "
           << Named(outcome.peer) << ", but " << Named(peer) << " sent " << bytes;
  }
  if (wrong_data.empty()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "when " << Describe() << " was completed, " << wrong_data;
}

Driver::Driver(Rank& rank)
    : rank_(rank), plugin_(LoadPlugin(rank)), state_(std::make_unique<State>(rank)) {
  if (const std::optional<Error>& error = state_->opening.error) throw Error(*error);
  rank.WatchProcess();
}

Driver::~Driver() {
  const MutexLock lock(Posted().mutex);
  std::erase_if(Posted().by_view, [&](const auto& each) { return &each.second->driver == this; });
  if (open_) Posted().abandoned.push_back(std::move(state_));
}

Task& Driver::Send(int peer, uint64_t bytes, uint64_t salt, uint32_t tag) {
  Task& task = state_->tasks.emplace_back(*this, PLAIT_SEND, peer,
                                          Message::To(rank_.number(), peer, bytes, salt));
  task.view.tag = tag;
  return task;
}

Task& Driver::Receive(int peer, uint64_t bytes, uint64_t salt, uint32_t tag) {
  Task& task = state_->tasks.emplace_back(*this, PLAIT_RECV, peer,
                                          Message::From(rank_.number(), peer, bytes, salt));
  task.view.tag = tag;
  return task;
}

Task& Driver::Collective(plait_kind kind, uint64_t count) {
  Task& task = state_->tasks.emplace_back(*this, kind, 0, Message::To(0, 0, count * sizeof(float)));
  task.view.count = count;
  task.view.type = PLAIT_FLOAT32;
  task.view.element_bytes = sizeof(float);
  task.fingerprint = {{1, 2, 3, 4}};
  task.view.fingerprint = &task.fingerprint;
  return task;
}

template <typename Function>
auto Driver::Call(const char* name, bool may_complete, Function function) {
  if (accelerator != nullptr) accelerator->Select();
  caller = {this, name, may_complete};
  const int result = CallPlugin(name, function);
  caller = {};
  for (Task* task : std::exchange(unread_, {})) CheckAndReuseBuffer(*task);
  return result;
}

void Driver::Post(const std::vector<Task*>& tasks) {
  std::vector<const plait_task*> views;
  for (Task* task : tasks) {
    task->given.scratch.fill(kJunk);
    task->view.scratch = &task->given.scratch[Task::kGuardBytes];
    std::memcpy(&task->given.view, &task->view, sizeof(plait_task));
    task->pending = true;
    ++pending_;
    views.push_back(&task->given.view);
    const MutexLock lock(Posted().mutex);
    Posted().by_view[views.back()] = task;
  }
  Call("post", true,
       [&] { return plugin_.table.post(transport(), views.data(), views.size()), 0; });
}

bool Driver::Progress() {
  const int before = pending_;
  const bool moved =
      Call("progress", true, [&] { return plugin_.table.progress(transport()); }) != 0;
  EXPECT_TRUE(moved || pending_ == before)
      << "progress completed a task, but returned 0, which says that nothing happened";
  if (std::exchange(wants_abort_, false)) Abort();
  return moved;
}

int Driver::Arm() {
  return Call("arm", false, [&] { return plugin_.table.arm(transport()); });
}

// The plugin's abort may run beside another call, so this touches none of the driver's state.
void Driver::Abort() const {
  caller = {this, "abort", false};
  CallPlugin("abort", [&] { plugin_.table.abort(transport()); });
  caller = {};
}

void Driver::Cancel(Task& task) {
  if (!task.pending) return;
  Call("cancel", true, [&] { return plugin_.table.cancel(transport(), &task.given.view), 0; });
}

void Driver::FailPeer(int peer) {
  Call("fail_peer", true, [&] { return plugin_.table.fail_peer(transport(), peer), 0; });
}

bool Driver::Supports(const plait_task& task) {
  return plugin_.table.supports != nullptr &&
         Call("supports", false, [&] { return plugin_.table.supports(transport(), &task); }) != 0;
}

void Driver::Close() {
  std::vector<Task*> tasks;
  for (Task& task : state_->tasks) tasks.push_back(&task);
  if (pending_ != 0) Abort();
  Await(tasks, "after abort");
  Call("close", false, [&] { return plugin_.table.close(transport()), 0; });
  open_ = false;
  for (const Task* task : tasks) {
    if (!task->completed) continue;
    ASSERT_TRUE(SameBytes(task->given, task->handed_back))
        << "the plugin wrote to the task or scratch space of " << task->Describe()
        << " after completing it";
    ASSERT_TRUE(task->message.buffer().IsAll(kJunk))
        << "the buffer of " << task->Describe() << " was written after the task was completed";
  }
}

bool Driver::ProgressUntil(const std::function<bool()>& done, std::chrono::milliseconds limit) {
  const Clock::time_point end = Clock::now() + limit;
  for (int idle = 0; !done(); ++idle) {
    if (Clock::now() > end) return false;
    if ((pending_ != 0 || plugin_.Needs(PLAIT_NEEDS_IDLE_PROGRESS)) && Progress()) idle = 0;
    if (idle > 8) std::this_thread::sleep_for(100us);
  }
  return true;
}

void Driver::Await(const std::vector<Task*>& tasks, const std::string& when) {
  const auto first = [&] {
    return std::ranges::find_if(tasks, [](Task* task) { return task->pending.load(); });
  };
  if (ProgressUntil([&] { return first() == tasks.end(); }, timeout())) return;
  const auto stuck = first();
  if (stuck == tasks.end()) return;
  throw std::runtime_error((*stuck)->Describe() + " was never completed" +
                           (when.empty() ? "" : " " + when) + ", though progress was called");
}

std::vector<Task*> Driver::PostExchange(uint64_t bytes, uint64_t salt) {
  std::vector tasks{&Send(rank_.At(1), bytes, salt), &Receive(rank_.At(-1), bytes, salt)};
  Post(tasks);
  return tasks;
}

::testing::AssertionResult Driver::Finish(const std::vector<Task*>& tasks,
                                          const std::string& when) {
  Await(tasks, when);
  for (const Task* task : tasks) {
    const auto result = task->Succeeded();
    if (result) continue;
    return ::testing::AssertionFailure() << when << (when.empty() ? "" : ": ") << result.message();
  }
  return ::testing::AssertionSuccess();
}

// Announces this rank's arrival at a barrier, and returns the keys that all the ranks set.
std::vector<std::string> Driver::Arrive() {
  static int meetings = 0;
  const std::string name = " at meeting " + std::to_string(++meetings);
  std::vector<std::string> words;
  for (int other = 0; other < rank_.size(); ++other) words.push_back(Named(other) + name);
  rank_.SetKey(words[rank_.number()]);
  return words;
}

void Driver::StoreBarrier() {
  for (const std::string& word : Arrive()) {
    if (ProgressUntil([&] { return rank_.HasKey(word); }, rank_.config().timeout)) continue;
    throw Error(PLAIT_ERROR_TIMEOUT, "another rank never reached the next step of the test");
  }
}

void Driver::StoreBarrierWithoutProgress() {
  for (const std::string& word : Arrive()) rank_.WaitForKey(word);
}

void Driver::WaitForKeyWithoutProgress(const std::string& word, const std::string& complaint) {
  const Clock::time_point end = Clock::now() + timeout();
  for (; !rank_.HasKey(word); std::this_thread::sleep_for(1ms)) {
    if (Clock::now() > end) throw std::runtime_error(complaint);
  }
}

// Null, after a failure, if the plugin does not hold the task.
Task* Driver::FindPending(const plait_task* view, const char* function) {
  Posted().mutex.AssertHeld();
  const auto found = Posted().by_view.find(view);
  if (found == Posted().by_view.end()) {
    ADD_FAILURE() << function << " was given a pointer that post did not give";
    return nullptr;
  }
  Task& task = *found->second;
  const std::string call = function + (" was called for " + task.Describe());
  if (!task.pending) {
    ADD_FAILURE() << call << ", which had already been completed";
    return nullptr;
  }
  if (caller.driver != &task.driver || !caller.may_complete) {
    ADD_FAILURE() << call
                  << (caller.driver == nullptr ? " from a thread of the plugin's own"
                                               : std::string(" within ") + caller.function)
                  << (caller.driver == nullptr || caller.driver == &task.driver
                          ? ""
                          : " of another group")
                  << ", and not within post, progress, cancel or fail_peer of the task's group";
  }
  return &task;
}

void Driver::OnEnqueued(const plait_task* view) {
  const MutexLock lock(Posted().mutex);
  Task* const task = FindPending(view, "host->enqueued");
  if (task == nullptr) return;
  EXPECT_TRUE(task->view.provider != nullptr && !std::exchange(task->enqueued, true))
      << "host->enqueued was called for " << task->Describe()
      << (task->view.provider != nullptr ? " a second time" : ", which is on no stream");
}

void Driver::OnFailing(const plait_task* view, const plait_outcome* outcome) {
  const MutexLock lock(Posted().mutex);
  Task* const task = FindPending(view, "host->failing");
  if (task == nullptr) return;
  EXPECT_TRUE(task->view.provider != nullptr && outcome != nullptr && outcome->status != PLAIT_OK)
      << "host->failing was called for " << task->Describe() << ", with no stream or no failure";
  task->driver.wants_abort_ = true;
}

void Driver::OnComplete(const plait_task* view, const plait_outcome* outcome) {
  const MutexLock lock(Posted().mutex);
  if (Task* task = FindPending(view, "host->complete")) task->driver.TakeBack(*task, outcome);
}

void Driver::TakeBack(Task& task, const plait_outcome* outcome) {
  ReadOutcome(task, outcome);
  const std::span<const std::byte> scratch = task.given.scratch;
  EXPECT_TRUE(IsJunk(scratch.first(Task::kGuardBytes)) && IsJunk(scratch.last(Task::kGuardBytes)))
      << "the plugin wrote outside the " << PLAIT_TASK_SCRATCH_BYTES
      << " bytes of scratch space of " << task.Describe();
  EXPECT_TRUE(SameBytes(task.given.view, task.view))
      << "the plugin changed the plait_task of " << task.Describe();
  if (poisons_) std::memset(&task.given, static_cast<int>(kJunk), sizeof(task.given));
  std::memcpy(&task.handed_back, &task.given, sizeof(task.given));
  // Reading device memory calls the plugin, which the host may not do from here.
  if (task.view.provider == nullptr) {
    CheckAndReuseBuffer(task);
  } else if (caller.driver == this) {
    unread_.push_back(&task);
  }
  task.completed = true;
  task.pending = false;
  --pending_;
}

}  // namespace plait::conformance
