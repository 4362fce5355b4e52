// What plait._C sets up as it loads: the classes under plait.ddp, those under plait.rpc and
// plait.autograd, and Plait's use of PyTorch's threads.
#pragma once

#include <pybind11/pybind11.h>

namespace plait::pytorch {

void BindReplica(pybind11::module_& module);
void BindHealing(pybind11::module_& module);
void BindRpc(pybind11::module_& module);
void LendThreadPool();

}  // namespace plait::pytorch
