// The classes of plait._C under plait.ddp, and under plait.rpc and plait.autograd.
#pragma once

#include <pybind11/pybind11.h>

namespace plait::pytorch {

void BindReplica(pybind11::module_& module);
void BindRpc(pybind11::module_& module);

}  // namespace plait::pytorch
