#include "plait/libtorch/rpc.hpp"

#include <pybind11/functional.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

#include "pytorch/csrc/backend.h"
#include "pytorch/csrc/bindings.h"

namespace plait::pytorch {
namespace {

using PythonMessage = std::tuple<py::bytes, Tensors, std::vector<rpc::Ref>>;
using Milliseconds = std::optional<int64_t>;

// A Python object that may be copied and destroyed without the GIL.
using Object = std::shared_ptr<py::object>;

Object Keep(py::object object) {
  return {new py::object(std::move(object)), [](py::object* kept) {
            // At exit the interpreter's own thread, which has the GIL, destroys what is left.
            std::optional<py::gil_scoped_acquire> gil;
            if (Py_IsInitialized() != 0) gil.emplace();
            delete kept;
          }};
}

rpc::Timeout TimeoutOf(Milliseconds given) { return given ? rpc::Timeout(*given) : std::nullopt; }

rpc::Message FromPython(const PythonMessage& given) {
  rpc::Message message{std::get<0>(given), {}, std::get<2>(given)};
  const Tensors& tensors = std::get<1>(given);
  // Finding a tensor's gradient edge takes a lock, whose holder may be waiting for the GIL.
  std::optional<py::gil_scoped_release> released;
  if (std::ranges::any_of(tensors, &at::Tensor::requires_grad)) released.emplace();
  for (const at::Tensor& tensor : tensors) message.tensors.push_back(libtorch::Pack(tensor));
  return message;
}

PythonMessage ToPython(const rpc::Message& message) {
  return {message.bytes, libtorch::UnpackAll(message.tensors), message.refs};
}

PyObject* remote_error = nullptr;

// Runs `body` without the GIL. A remote failure becomes a RemoteError, with its kind and text.
template <typename Body>
auto Blocking(Body body) {
  return Translated([&] {
    try {
      const py::gil_scoped_release released;
      return body();
    } catch (const rpc::RemoteError& error) {
      if (error.kind().empty()) throw;
      PyErr_SetObject(remote_error,
                      py::make_tuple(py::bytes(error.kind()), py::bytes(error.what())).ptr());
      throw py::error_already_set();
    }
  });
}

class PythonValue final : public rpc::Value {
 public:
  PythonValue(py::object value, Object encode)
      : value_(Keep(std::move(value))), encode_(std::move(encode)) {}

  const py::object& value() const { return *value_; }

  rpc::Message Encode() const override {
    // The caller's mode decides whether a result is recorded, and not that of the answering thread.
    const c10::InferenceMode ordinary(false);
    const py::gil_scoped_acquire gil;
    try {
      return FromPython((*encode_)(*value_).cast<PythonMessage>());
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(std::string("the result cannot be sent: ") + error.what());
    } catch (const c10::Error& error) {
      throw std::runtime_error(std::string("the result cannot be sent: ") +
                               error.what_without_backtrace());
    }
  }

 private:
  Object value_;
  Object encode_;
};

// A future's error. Each wait for that future raises a new exception from `make`, since one that
// was raised before would hold the frames of its traceback, and through them the future.
class FutureError final : public py::builtin_exception {
 public:
  FutureError(const std::string& text, py::object make)
      : builtin_exception(text), make_(Keep(std::move(make))) {}

  void set_error() const override {
    const py::object error = (*make_)();
    PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  }

 private:
  Object make_;
};

// Python's set_exception only stores a result, so wait_all would not end at the first failure.
void FailFuture(const torch::jit::PythonFutureWrapper& future, const std::string& text,
                py::object make) {
  const std::exception_ptr error = std::make_exception_ptr(FutureError(text, std::move(make)));
  const py::gil_scoped_release released;
  future.fut->setError(error);
}

struct PythonReply {
  rpc::Reply reply;
  Object encode;
};

struct PythonAgent {
  // NOLINTNEXTLINE(bugprone-exception-escape): pybind11 throws only if Python is broken.
  ~PythonAgent() {
    WithoutGil([&] { agent.reset(); });
  }

  Object encode;
  std::unique_ptr<rpc::Agent> agent;
};

// `start` makes the agent from its options.
std::unique_ptr<PythonAgent> MakeAgent(
    uint32_t threads, int64_t timeout_ms, py::object serve, py::object encoder,
    const std::function<std::unique_ptr<rpc::Agent>(rpc::Options)>& start) {
  auto made = std::make_unique<PythonAgent>(Keep(std::move(encoder)));
  rpc::Options options{.threads = threads,
                       .timeout = std::chrono::milliseconds(timeout_ms),
                       .engine = std::make_shared<libtorch::Engine>(),
                       .while_waiting = CheckSignals};
  options.functions[""] = [serve = Keep(std::move(serve)), encode = made->encode](
                              const rpc::Message& arguments, const rpc::Reply& reply) {
    // So that a function which turns gradients off does not do so for its thread's next one.
    const at::AutoGradMode with_gradients(true);
    const py::gil_scoped_acquire gil;
    auto [bytes, tensors, refs] = ToPython(arguments);
    (*serve)(bytes, tensors, refs, PythonReply{reply, encode});
  };
  // Keeps one Python thread state for the thread's life. Otherwise each call would make its own.
  options.around_thread = [](const std::function<void()>& life) {
    const py::gil_scoped_acquire state;
    const py::gil_scoped_release released;
    life();
  };
  Blocking([&] { made->agent = start(std::move(options)); });
  return made;
}

std::unique_ptr<PythonAgent> MakeFixedAgent(const std::string& name,
                                            const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const Settings& settings, uint32_t threads,
                                            int64_t timeout_ms, py::object serve,
                                            py::object encoder) {
  return MakeAgent(threads, timeout_ms, std::move(serve), std::move(encoder),
                   [&](rpc::Options options) {
                     return std::make_unique<rpc::Agent>(
                         name, CreateOn(store, rank, size, settings), std::move(options));
                   });
}

std::unique_ptr<PythonAgent> MakeDynamicAgent(const std::string& name,
                                              const std::string& rendezvous, int rank,
                                              const Settings& settings, uint32_t threads,
                                              int64_t timeout_ms, py::object serve,
                                              py::object encoder) {
  const GroupConfig config{settings.name, settings.backend, settings.options, settings.timeout,
                           rendezvous};
  return MakeAgent(threads, timeout_ms, std::move(serve), std::move(encoder),
                   [&](rpc::Options options) {
                     return std::make_unique<rpc::Agent>(name, rank, config, std::move(options));
                   });
}

// Agent::Call or Agent::Remote.
template <auto Method>
auto SendCall(PythonAgent& self, int32_t worker, const PythonMessage& given, Milliseconds timeout) {
  return Blocking([&, message = FromPython(given)]() mutable {
    return std::invoke(Method, *self.agent, worker, "", std::move(message), TimeoutOf(timeout));
  });
}

struct PythonContext {
  std::unique_ptr<rpc::Context> context;
};

void BindHandles(py::module_& module) {
  py::class_<rpc::Future>(module, "Pending")
      .def("wait", WithGil([](const rpc::Future& self) {
             return ToPython(*Blocking([&] { return &self.Wait(); }));
           }))
      .def("await_done", NoGil([](const rpc::Future& self) {
             try {
               self.Wait();
             } catch (const std::exception&) {
               if (!self.done()) throw;
             }
           }))
      .def("then", WithGil([](const rpc::Future& self, py::object continuation) {
             Blocking([&, run = Keep(std::move(continuation))] {
               self.Then([run](const rpc::Future& /*done*/) {
                 const at::AutoGradMode with_gradients(true);
                 const py::gil_scoped_acquire gil;
                 (*run)();
               });
             });
           }));
  py::class_<rpc::Ref>(module, "Ref")
      .def("owner", &rpc::Ref::owner)
      .def("owner_name", &rpc::Ref::owner_name)
      .def("id", &rpc::Ref::id)
      .def("is_owner", &rpc::Ref::is_owner)
      .def("is_confirmed", NoGil([](const rpc::Ref& self) { return self.is_confirmed(); }))
      .def("fetch", WithGil([](const rpc::Ref& self, Milliseconds timeout) {
             return Blocking([&] { return self.Fetch(TimeoutOf(timeout)); });
           }))
      .def("local_value", WithGil([](const rpc::Ref& self, Milliseconds timeout) -> py::object {
             const auto value = Blocking([&] { return self.LocalValue(TimeoutOf(timeout)); });
             return static_cast<const PythonValue&>(*value).value();
           }));
  py::class_<PythonReply>(module, "Reply")
      .def("send", WithGil([](const PythonReply& self, py::object value) {
             auto kept = std::make_shared<PythonValue>(std::move(value), self.encode);
             // A thread that has the context's lock may need the GIL, to free a gradient.
             Blocking([&] { self.reply.Send(std::move(kept)); });
           }))
      .def("fail", NoGil([](const PythonReply& self, const std::string& kind,
                            const std::string& text) { self.reply.Fail(kind, text); }));
  py::class_<PythonContext>(module, "Context")
      .def("id", [](const PythonContext& self) { return self.context ? self.context->id() : 0; })
      .def("end", NoGil([](PythonContext& self) { self.context.reset(); }));
}

}  // namespace

void BindRpc(py::module_& module) {
  using Self = PythonAgent;
  remote_error = PyErr_NewException("plait._C.RemoteError", PyExc_RuntimeError, nullptr);
  module.attr("RemoteError") = py::handle(remote_error);
  module.def("is_recording",
             [] { return rpc::Context::Current() != 0 && libtorch::IsRecording(); });
  module.def("fail_future", WithGil(FailFuture));
  BindHandles(module);
  py::class_<Self>(module, "Agent")
      .def(py::init(WithGil(MakeFixedAgent)))
      .def_static("join", WithGil(MakeDynamicAgent))
      .def("shutdown", WithGil([](Self& self, bool is_graceful, int64_t timeout_ms) {
             Blocking([&] {
               is_graceful ? self.agent->Shutdown(std::chrono::milliseconds(timeout_ms))
                           : self.agent->Stop();
             });
           }))
      .def("has_stopped", [](const Self& self) { return self.agent->has_stopped(); })
      .def("names", [](const Self& self) { return self.agent->names(); })
      .def("workers", [](const Self& self) { return self.agent->workers(); })
      .def("find", WithGil([](const Self& self, const std::string& name) {
             return Translated([&] { return self.agent->Find(name); });
           }))
      .def("counts", NoGil([](const Self& self) {
             const rpc::Counts counts = self.agent->counts();
             return std::tuple(counts.calls, counts.values, counts.references, counts.contexts);
           }))
      .def("call", WithGil(SendCall<&rpc::Agent::Call>))
      .def("remote", WithGil(SendCall<&rpc::Agent::Remote>))
      .def("own", WithGil([](Self& self, py::object value) {
             return self.agent->Own(std::make_shared<PythonValue>(std::move(value), self.encode));
           }))
      .def("new_context", WithGil([](Self& self) {
             return Blocking(
                 [&] { return PythonContext{std::make_unique<rpc::Context>(*self.agent)}; });
           }))
      .def("backward",
           WithGil([](Self& self, uint64_t context, const Tensors& losses, bool retains) {
             Blocking([&] { libtorch::Backward(*self.agent, context, losses, retains); });
           }))
      .def("gradients", WithGil([](Self& self, uint64_t context) {
             return Blocking([&] { return libtorch::GradientsOf(*self.agent, context); });
           }));
}

}  // namespace plait::pytorch
