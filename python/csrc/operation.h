// One call on Python's arrays: its plait_op, its request, and the arrays that it keeps alive.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "python/csrc/array.h"
#include "python/csrc/blocks.h"
#include "python/csrc/interpreter.h"

namespace plait::python {

// The positional arguments of Group.run in _core.pyi. Those that are left out are None.
class Call {
 public:
  enum Index {
    kKind,
    kInput,
    kOutput,
    kTimeout,
    kReduction,
    kScale,
    kPeer,
    kTag,
    kInputCounts,
    kInputOffsets,
    kOutputCounts,
    kOutputOffsets,
  };

  explicit Call(std::span<PyObject* const> arguments) : arguments_(arguments) {}

  PyObject* operator[](Index i) const { return i < arguments_.size() ? arguments_[i] : Py_None; }
  bool has(Index i) const { return (*this)[i] != Py_None; }
  plait_kind kind() const;

 private:
  std::span<PyObject* const> arguments_;
};

class Operation {
 public:
  // An operation that is still pending is set aside, until ReleaseAbandoned finds it complete.
  struct Abandon {
    void operator()(Operation* operation) const;
  };
  using Pointer = std::unique_ptr<Operation, Abandon>;

  // Checks the call. `group` is the Python object, which this keeps open until it is complete.
  static Pointer Make(const Call& call, PyObject* group, int rank, int size);
  // Starts all or none. Needs no GIL.
  static void Post(const Group& group, std::span<const Pointer> operations);
  // Looks at all, or at so few that every call can afford it.
  static void ReleaseAbandoned(bool all);

  // Whether it is complete. Needs no GIL.
  bool Poll(uint64_t patience_ms) const;
  // As that, but honors Ctrl-C, and finishes it.
  bool Await(uint64_t patience_ms);
  // Releases the arrays of an operation that is complete.
  void Finish();
  // Throws a complete operation's failure. Gives (source, elements) for a receive, or else None.
  Ref Result() const;
  void SetTimeout(uint64_t timeout_ms) const;

 private:
  Operation(const Call& call, PyObject* group, int rank, int size);
  void ReadReduction(const Call& call, const Element& element);
  void ReadSizes(const Call& call, const Array* input, const Array* output, int rank, int size);

  Op op_;
  double scale_ = 1;
  uint64_t element_bytes_ = 0;
  Blocks input_blocks_;
  Blocks output_blocks_;
  Ref group_;
  std::optional<Array> input_;  // Empty if the output is the input too.
  std::optional<Array> output_;
  std::optional<Request> request_;
  bool finished_ = false;
};

}  // namespace plait::python
