// _core.Group: making groups, and starting operations on them.
#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <future>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "python/csrc/arguments.h"
#include "python/csrc/class.h"
#include "python/csrc/handle.h"
#include "python/csrc/module.h"

namespace plait::python {
namespace {

using GroupClass = Class<Handle>;

constexpr const char* kInterrupted = "a signal, such as Ctrl-C, interrupted its call";

// ---- Making groups ----

std::chrono::milliseconds ToDuration(PyObject* timeout) {
  return std::chrono::milliseconds(std::min<uint64_t>(ToTimeout(timeout), INT64_MAX));
}

GroupConfig ToConfig(PyObject* settings) {
  const char* name = nullptr;
  const char* backend = nullptr;
  const char* options = nullptr;
  PyObject* timeout = nullptr;
  Parse(settings, "sssO;a group's name, backend and options must be text", &name, &backend,
        &options, &timeout);
  return {name, backend, options, ToDuration(timeout)};
}

GroupConfig ToConfig(PyObject* settings, PyObject* rendezvous) {
  GroupConfig config = ToConfig(settings);
  const char* url = nullptr;
  if (PyArg_Parse(rendezvous, "s;the rendezvous must be text, such as \"file://PATH\"", &url) ==
      0) {
    throw PythonError();
  }
  config.rendezvous = url;
  return config;
}

// The core cannot be interrupted while it makes a group, so `make` runs on a thread that Ctrl-C
// abandons, as does closing `parent`. That thread then destroys the group, if it gets one.
template <typename Make>
Ref MakeInterruptibly(Make make, const Handle* parent = nullptr) {
  std::promise<Group> promise;
  std::future<Group> made = promise.get_future();
  std::thread([promise = std::move(promise), make = std::optional(std::move(make))]() mutable {
    try {
      Group group = (*std::exchange(make, std::nullopt))();
      promise.set_value(std::move(group));
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  }).detach();
  const auto is_ready = [&] {
    const GilReleased released;
    return made.wait_for(std::chrono::milliseconds(kSignalIntervalMs)) == std::future_status::ready;
  };
  while (!is_ready()) {
    CheckSignals();
    if (parent != nullptr && parent->closed()) {
      Fail<PLAIT_ERROR_ABORTED>("the group was closed while another was being made from it");
    }
  }
  Group group = made.get();
  return group ? GroupClass::New(Handle(std::move(group))) : None();
}

template <typename Make>
Ref MakeChild(PyObject* self, const Make& make) {
  Handle& parent = GroupClass::Of(self);
  const Handle::MakingChild making(parent);
  try {
    return MakeInterruptibly([group = parent.Borrow(), make] { return make(*group); }, &parent);
  } catch (const PythonError&) {
    parent.TryAbort(kInterrupted);
    throw;
  }
}

// Converts the arguments of a collective. If one is bad, the call still uses up its number.
template <typename Convert>
auto ConvertOrSkip(PyObject* self, const Convert& convert) {
  try {
    return convert();
  } catch (const std::exception&) {
    GroupClass::Of(self).SkipCollective();
    throw;
  }
}

Ref Create(PyObject* /*module*/, PyObject* arguments) {
  PyObject* settings = nullptr;
  PyObject* rendezvous = nullptr;
  PyObject* rank = nullptr;
  PyObject* size = nullptr;
  Parse(arguments, "OOOO", &settings, &rendezvous, &rank, &size);
  GroupConfig config = ToConfig(settings, rendezvous);
  if ((rank == Py_None) != (size == Py_None)) {
    Fail("give both rank and size, or neither to take them from the launcher");
  }
  if (size != Py_None) {
    config.size = ToInteger(size, "size", 1, INT32_MAX);
    config.rank = ToInteger(rank, "rank", 0, config.size - 1);
  }
  return MakeInterruptibly([config] { return Group::Create(config); });
}

Ref Subgroup(PyObject* self, PyObject* arguments) {
  PyObject* settings = nullptr;
  PyObject* members = nullptr;
  Parse(arguments, "OO", &settings, &members);
  const std::vector<uint64_t> listed =
      ToIntegers(members, "a member", GroupClass::Of(self).size() - 1);
  return MakeChild(self, [config = ToConfig(settings),
                          ranks = std::vector<int32_t>(listed.begin(), listed.end())](
                             const Group& group) { return group.Subgroup(ranks, config); });
}

Ref Split(PyObject* self, PyObject* arguments) {
  GroupConfig config;
  int32_t color = PLAIT_NO_COLOR;
  int32_t key = 0;
  ConvertOrSkip(self, [&] {
    std::array<PyObject*, 3> given{};
    Parse(arguments, "OOO", &given[0], &given[1], &given[2]);
    config = ToConfig(given[0]);
    if (given[1] != Py_None) color = ToInteger(given[1], "color", 0, INT32_MAX);
    key = ToInteger(given[2], "key", INT32_MIN, INT32_MAX);
  });
  return MakeChild(self, [=](const Group& group) { return group.Split(color, key, config); });
}

Ref Shrink(PyObject* self, PyObject* arguments) {
  PyObject* settings = nullptr;
  Parse(arguments, "O", &settings);
  return MakeChild(
      self, [config = ToConfig(settings)](const Group& group) { return group.Shrink(config); });
}

// ---- Growing ----

// Of a call whose arguments are the settings and the rendezvous.
GroupConfig ToAddress(PyObject* arguments) {
  PyObject* settings = nullptr;
  PyObject* rendezvous = nullptr;
  Parse(arguments, "OO", &settings, &rendezvous);
  return ToConfig(settings, rendezvous);
}

Ref Listen(PyObject* self, PyObject* arguments) {
  const GroupConfig config = ToAddress(arguments);
  GroupClass::Of(self).Use([&](const Group& group) { group.Listen(config); });
  return None();
}

Ref Join(PyObject* /*module*/, PyObject* arguments) {
  PyObject* settings = nullptr;
  PyObject* rendezvous = nullptr;
  PyObject* rank = nullptr;
  Parse(arguments, "OOO", &settings, &rendezvous, &rank);
  GroupConfig config = ToConfig(settings, rendezvous);
  if (PyUnicode_Check(rank) && PyUnicode_CompareWithASCIIString(rank, "any") == 0) {
    config.rank = PLAIT_ANY_RANK;
  } else if (rank != Py_None) {
    config.rank = ToInteger(rank, "rank", 0, INT32_MAX - 1);
    config.size = config.rank + 1;  // With no size, rank 0 would mean the launcher's.
  }
  return MakeInterruptibly([config] { return Group::Join(config); });
}

Ref Merge(PyObject* self, PyObject* arguments) {
  const GroupConfig config = ConvertOrSkip(self, [&] { return ToAddress(arguments); });
  return MakeChild(self, [config](const Group& group) { return group.Merge(config); });
}

Ref Waiting(PyObject* self, PyObject* patience) {
  using Clock = std::chrono::steady_clock;
  for (uint64_t left = ToMilliseconds(patience);; CheckSignals()) {
    const std::chrono::milliseconds slice(std::min(left, kSignalIntervalMs));
    const Clock::time_point end = Clock::now() + slice;
    const int32_t count =
        GroupClass::Of(self).Use([&](const Group& group) { return group.Waiting(slice); });
    left -= slice.count();
    // The core ends a wait early if a member is lost or the group fails.
    if (count > 0 || left == 0 || Clock::now() < end) return Own(PyLong_FromLong(count));
  }
}

Ref Admit(PyObject* self, PyObject* timeout) {
  const auto limit = ConvertOrSkip(self, [&] { return ToDuration(timeout); });
  return MakeChild(self, [limit](const Group& group) { return group.Admit(limit); });
}

// ---- Operations ----

Operation::Pointer Prepare(PyObject* self, const Call& call) {
  const Handle& handle = GroupClass::Of(self);
  const auto refuse = [&] {
    const plait_kind kind = call.kind();
    if (kind != PLAIT_SEND && kind != PLAIT_RECV) handle.SkipCollective();
    return kind;
  };
  try {
    return Operation::Make(call, self, handle.rank(), handle.size());
  } catch (const Error& error) {
    const char* const name = plait_name_format(PLAIT_KINDS, refuse());
    throw Error(error.status(), Cat("rank ", handle.rank(), " of ", handle.size(), ": ", name,
                                    " was refused: ", error.what()));
  } catch (const std::exception&) {
    refuse();
    throw;
  }
}

// `calls` is a tuple of tuples.
std::vector<Operation::Pointer> PrepareAll(PyObject* self, PyObject* calls) {
  std::vector<Operation::Pointer> operations;
  for (Py_ssize_t i = 0; i < PyTuple_Size(calls); ++i) {
    PyObject* const call = PyTuple_GetItem(calls, i);
    if (PyTuple_Size(call) < 0) throw PythonError();
    std::vector<PyObject*> arguments(PyTuple_Size(call));
    for (size_t j = 0; j < arguments.size(); ++j) arguments[j] = PyTuple_GetItem(call, j);
    operations.push_back(Prepare(self, Call(arguments)));
  }
  return operations;
}

// Gives the last operation's result. plait_group_run would be shorter, but cannot be interrupted.
Ref PostAndWait(PyObject* self, std::span<const Operation::Pointer> operations) {
  // Long enough for an abort to end all but an operation on a busy stream.
  constexpr uint64_t kAbortPatienceMs = 2000;
  const Handle& handle = GroupClass::Of(self);
  const auto poll_all = [&](uint64_t patience_ms) {
    return std::ranges::all_of(operations,
                               [&](const auto& each) { return each->Poll(patience_ms); });
  };
  const bool complete = handle.Use([&](const Group& group) {
    Operation::Post(group, operations);
    return poll_all(kSignalIntervalMs);
  });
  try {
    for (const auto& each : operations)
      complete ? each->Finish() : void(each->Await(PLAIT_NO_TIMEOUT));
  } catch (const PythonError&) {
    // The caller has no request to wait for, and must not find its arrays changing later.
    handle.TryAbort(kInterrupted);
    const GilReleased released;
    poll_all(kAbortPatienceMs);
    throw;
  }
  Operation::ReleaseAbandoned(/*all=*/false);
  Ref result = None();
  for (const auto& each : operations) result = each->Result();
  return result;
}

PyObject* Run(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return Guard([&] {
    const Operation::Pointer operation = Prepare(self, Call({arguments, arguments + count}));
    return PostAndWait(self, {&operation, 1});
  });
}

Ref RunBatch(PyObject* self, PyObject* calls) { return PostAndWait(self, PrepareAll(self, calls)); }

Ref PostBatch(PyObject* self, PyObject* calls) {
  Operation::ReleaseAbandoned(/*all=*/false);
  std::vector<Operation::Pointer> operations = PrepareAll(self, calls);
  GroupClass::Of(self).Use([&](const Group& group) { Operation::Post(group, operations); });
  Ref requests = Own(PyList_New(std::ssize(operations)));
  for (size_t i = 0; i < operations.size(); ++i) {
    PyList_SetItem(requests.get(), i, NewRequest(std::move(operations[i])).release());
  }
  return requests;
}

// ---- The rest ----

Ref Describe(PyObject* self, PyObject* /*none*/) {
  const Handle& handle = GroupClass::Of(self);
  const std::string backend = handle.Use([](const Group& group) { return group.backend(); });
  return Own(Py_BuildValue("iis", handle.rank(), handle.size(), backend.c_str()));
}

Ref LostRanks(PyObject* self, PyObject* /*none*/) {
  Ref list = Own(PyList_New(0));
  for (const int rank : GroupClass::Of(self).Use(std::mem_fn(&Group::LostRanks))) {
    if (PyList_Append(list.get(), Own(PyLong_FromLong(rank)).get()) != 0) throw PythonError();
  }
  return list;
}

Ref Translate(PyObject* self, PyObject* arguments) {
  int rank = 0;
  PyObject* to = nullptr;
  Parse(arguments, "iO!", &rank, Py_TYPE(self), &to);
  // With the GIL held, no thread can close either group meanwhile.
  const std::optional<int32_t> translated =
      GroupClass::Of(self).Borrow()->Translate(rank, *GroupClass::Of(to).Borrow());
  return translated ? Own(PyLong_FromLong(*translated)) : None();
}

Ref Dump(PyObject* self, PyObject* directory) {
  const char* path = nullptr;
  if (directory != Py_None && PyArg_Parse(directory, "y", &path) == 0) throw PythonError();
  GroupClass::Of(self).Use([&](const Group& group) { Check(plait_group_dump(group.get(), path)); });
  return None();
}

Ref Abort(PyObject* self, PyObject* arguments) {
  const char* reason = nullptr;
  Parse(arguments, "s;the reason must be text", &reason);
  GroupClass::Of(self).Use([&](const Group& group) { group.Abort(reason); });
  return None();
}

Ref Close(PyObject* self, PyObject* /*none*/) {
  GroupClass::Of(self).Close();
  Operation::ReleaseAbandoned(/*all=*/true);
  return None();
}

Ref Closed(PyObject* self, PyObject* /*none*/) {
  return Own(PyBool_FromLong(GroupClass::Of(self).closed() ? 1 : 0));
}

}  // namespace

void AddGroup(PyObject* module) {
  static PyMethodDef functions[] = {
      Method<Create>("create", METH_VARARGS), Method<Join>("join", METH_VARARGS), {}};
  static PyMethodDef methods[] = {
      Method<Subgroup>("subgroup", METH_VARARGS),
      Method<Split>("split", METH_VARARGS),
      Method<Shrink>("shrink", METH_VARARGS),
      Method<Listen>("listen", METH_VARARGS),
      Method<Merge>("merge", METH_VARARGS),
      Method<Waiting>("waiting", METH_O),
      Method<Admit>("admit", METH_O),
      {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Run)), METH_FASTCALL},
      Method<RunBatch>("run_batch", METH_VARARGS),
      Method<PostBatch>("post_batch", METH_VARARGS),
      Method<Describe>("describe", METH_NOARGS),
      Method<LostRanks>("lost_ranks", METH_NOARGS),
      Method<Translate>("translate", METH_VARARGS),
      Method<Dump>("dump", METH_O),
      Method<Abort>("abort", METH_VARARGS),
      Method<Close>("close", METH_NOARGS),
      Method<Closed>("closed", METH_NOARGS),
      {}};
  if (PyModule_AddFunctions(module, functions) != 0) throw PythonError();
  GroupClass::AddTo(module, "plait._core.Group", {{Py_tp_methods, methods}});
}

}  // namespace plait::python
