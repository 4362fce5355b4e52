// Tensors whose negation or conjugation is only a bit, such as `z.conj().imag`. PyTorch's
// dispatcher hands a backend resolved copies of those, since c10d's operators do not say which
// arguments they write, and the result is lost with the copy. Plait's groups get the tensors
// themselves.
#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace plait::pytorch {
namespace {

bool CallsPlait(c10::ArrayRef<c10::IValue> arguments, c10::DispatchKeySet keys) {
  const c10::DeviceType device = c10::dispatchKeyToDeviceType(
      c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey()));
  const auto& group_type = c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>();
  return std::ranges::any_of(arguments, [&](const c10::IValue& argument) {
    if (!argument.isObject() || argument.toObjectRef().type() != group_type) return false;
    const auto group = argument.toCustomClass<c10d::ProcessGroup>();
    return std::ranges::count(group->getDeviceTypes(), device, &c10::Device::type) != 0 &&
           group->getBackend(device)->getBackendName() == "plait";
  });
}

template <c10::DispatchKey Bit>
struct LazyBit final : at::native::MathOpFallback {
  LazyBit() : MathOpFallback(Bit, c10::toString(Bit)) {}
  bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(Bit); }

  static void Dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
    if (!CallsPlait(torch::jit::last(*stack, op.schema().arguments().size()), keys)) {
      return LazyBit().fallback_impl(op, keys, stack);
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Bit), stack);
  }

  static void Register(torch::Library& library) {
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      if (op.getNamespace() != "c10d") continue;
      library.impl(c10::toString(op).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&Dispatch>());
    }
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(c10d, Negative, library) {
  LazyBit<c10::DispatchKey::Negative>::Register(library);
}
TORCH_LIBRARY_IMPL(c10d, Conjugate, library) {
  LazyBit<c10::DispatchKey::Conjugate>::Register(library);
}

}  // namespace plait::pytorch
