# For find_package(Plait). Its targets:
#   Plait::plait      the C and C++ API
#   Plait::plugin     the headers alone, for a plugin
#   Plait::kit        those and the plugin kit, whose C source it adds to the plugin
#   Plait::ddp        the gradient reducer; it adds its adapter's source to a target that has libtorch
#   Plait::rpc        RPC and distributed autograd; likewise
#   Plait::command    the `plait` program
if(TARGET Plait::plait)
  return()
endif()
get_filename_component(_plait_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(Plait::plugin INTERFACE IMPORTED)
set_target_properties(Plait::plugin PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_plait_prefix}/include")

add_library(Plait::kit INTERFACE IMPORTED)
set_target_properties(Plait::kit PROPERTIES
  INTERFACE_SOURCES "${_plait_prefix}/share/plait/kit/kit.c"
  INTERFACE_COMPILE_FEATURES c_std_99
  INTERFACE_LINK_LIBRARIES Plait::plugin)

add_library(Plait::plait SHARED IMPORTED)
set_target_properties(Plait::plait PROPERTIES
  IMPORTED_LOCATION "${_plait_prefix}/lib/libplait.so"
  IMPORTED_SONAME libplait.so
  INTERFACE_LINK_LIBRARIES Plait::plugin)

foreach(_plait_library ddp rpc)
  add_library(Plait::${_plait_library} STATIC IMPORTED)
  set_target_properties(Plait::${_plait_library} PROPERTIES
    IMPORTED_LOCATION "${_plait_prefix}/lib/libplait_${_plait_library}.a"
    INTERFACE_SOURCES "${_plait_prefix}/share/plait/libtorch/${_plait_library}_adapter.cc"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_LINK_LIBRARIES Plait::plait)
endforeach()
set_property(TARGET Plait::rpc APPEND PROPERTY INTERFACE_LINK_LIBRARIES Plait::ddp)

add_executable(Plait::command IMPORTED)
set_target_properties(Plait::command PROPERTIES IMPORTED_LOCATION "${_plait_prefix}/bin/plait")

unset(_plait_library)
unset(_plait_prefix)
