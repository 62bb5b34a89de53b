# Written by restride.
#
# restride_kernels  The kernels. To have ExecuTorch's code generator register them, give it functions.yaml.
# restride_ops_lib  Or link this beside portable_ops_lib: it registers them for the program's dtypes and dim orders.

cmake_minimum_required(VERSION 3.19)
project(restride_kernels C CXX)

add_library(restride_kernels STATIC restride_copy.c restride_views.cpp restride_ops.cpp restride_indexed.cpp)
target_include_directories(restride_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(restride_kernels PUBLIC cxx_std_17)

if(NOT TARGET executorch_core)
  find_package(executorch CONFIG REQUIRED)
endif()
if(TARGET executorch_core)
  target_link_libraries(restride_kernels PUBLIC executorch_core $<TARGET_NAME_IF_EXISTS:extension_threadpool>)
else()
  # The Python package describes itself with variables.
  target_include_directories(restride_kernels SYSTEM PUBLIC ${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(restride_kernels PUBLIC ${EXECUTORCH_COMPILE_DEFINITIONS})
  target_link_libraries(restride_kernels PUBLIC ${EXECUTORCH_LIBRARIES})
endif()

# Objects, because a linker takes nothing from an archive unless a symbol is asked for.
add_library(restride_ops_lib OBJECT restride_register.cpp)
target_link_libraries(restride_ops_lib PUBLIC restride_kernels)
