// The data and layout of libtorch's tensors in messages. rpc::Tensor::variable is left alone.
#pragma once

#include <ATen/ATen.h>

#include "plait/rpc.hpp"

namespace plait::libtorch::detail {

rpc::Tensor Encode(const at::Tensor& tensor);
// Returns a leaf, which requires a gradient if the sender's tensor did.
at::Tensor Decode(const rpc::Tensor& sent);

}  // namespace plait::libtorch::detail
