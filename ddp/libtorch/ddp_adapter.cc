// libtorch's adapter for plait/libtorch/ddp.hpp, as one translation unit. Compile this file with
// your program. It is empty without libtorch 2.10 or later.
#if __has_include(<torch/version.h>)
#include <torch/version.h>
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 210
#include "autograd_reducer.cc"
#include "backward_pass.cc"
#include "bucket_allocator.cc"
#include "catch_up.cc"
#include "gradient.cc"
#include "module.cc"
#include "replica.cc"
#include "tensors.cc"
#endif
#endif
