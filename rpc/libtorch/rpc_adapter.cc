// libtorch's adapter for plait/libtorch/rpc.hpp, as one translation unit. Compile this file with
// your program, and ddp_adapter.cc too. It is empty without libtorch 2.10 or later.
#if __has_include(<torch/version.h>)
#include <torch/version.h>
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 210
#include "engine.cc"
#include "local_pass.cc"
#include "tensor_codec.cc"
#endif
#endif
