# Enables CUDA as MORAINE_CUDA asks, with the toolkit that scripts/cuda_setup chooses, and sets `cuda_usable`. If that is
# true, `cuda_is_fetched` says whether the toolkit is in the build folder, and `cuda_needs` what a user's machine needs.
set(cuda_usable FALSE)

# Exists while this machine has a card that the build cannot use, and says why. scripts/run.sh shows it.
set(excuse ${PROJECT_BINARY_DIR}/no-cuda-module.txt)
file(REMOVE ${excuse})

# `make run` allows one configuration to install things, and not those that follow it.
set(may_install ${MORAINE_SET_UP_GPU})
unset(MORAINE_SET_UP_GPU CACHE)

# Sets `answer` to the JSON of scripts/cuda_setup.
function(choose_toolkit)
  find_program(MORAINE_PYTHON python3)
  if(NOT MORAINE_PYTHON)
    message(FATAL_ERROR "python3, which chooses the CUDA toolkit, was not found: install it, or set -DMORAINE_CUDA=OFF")
  endif()
  # As CMake does, take these from the environment once and keep them.
  foreach(pair IN ITEMS CUDACXX:COMPILER CUDAHOSTCXX:HOST_COMPILER CUDAARCHS:ARCHITECTURES)
    string(REGEX MATCH "(.*):(.*)" pair ${pair})
    if(NOT "$ENV{${CMAKE_MATCH_1}}" STREQUAL "")
      set(CMAKE_CUDA_${CMAKE_MATCH_2} "$ENV{${CMAKE_MATCH_1}}" CACHE STRING "From ${CMAKE_MATCH_1}")
    endif()
  endforeach()
  set(nvcc ${CMAKE_CUDA_COMPILER})
  if(NOT nvcc AND CUDAToolkit_ROOT)
    set(nvcc ${CUDAToolkit_ROOT}/bin/nvcc)
  endif()
  string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
  set(options --build=${PROJECT_BINARY_DIR} --project-compiler=${CMAKE_CXX_COMPILER} --nvcc=${nvcc}
    --host-compiler=${CMAKE_CUDA_HOST_COMPILER} --architectures=${architectures})
  if(MORAINE_RELEASE)
    list(APPEND options --release-driver=${MORAINE_OLDEST_DRIVER})
  endif()
  if(may_install)
    list(APPEND options --install)
  endif()
  execute_process(COMMAND ${MORAINE_PYTHON} -B -m cuda_setup ${options}
    WORKING_DIRECTORY ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../scripts OUTPUT_VARIABLE answer COMMAND_ERROR_IS_FATAL ANY)
  set(answer "${answer}" PARENT_SCOPE)
endfunction()

function(do_without problem)
  string(JSON has_card GET "${answer}" has_card)
  string(JSON has_nvcc GET "${answer}" has_nvcc)
  string(REPLACE "\n" "\n  " lines "  ${problem}")  # CMake leaves indented lines as they are.
  if(NOT MORAINE_CUDA STREQUAL "AUTO" OR (MORAINE_RELEASE AND has_nvcc))
    message(FATAL_ERROR "The CUDA module cannot be built (-DMORAINE_CUDA=OFF leaves it out):\n${lines}")
  elseif(has_card OR has_nvcc OR MORAINE_RELEASE)
    message(WARNING "Building WITHOUT the CUDA module, so this build cannot use a GPU:\n${lines}")
  else()
    message(STATUS "Building for the CPU alone: neither an NVIDIA card nor nvcc was found")
  endif()
  if(has_card)
    file(WRITE ${excuse} "${lines}\n")
  endif()
endfunction()

# CMake detects a compiler and its libraries once for each build folder, and would mix two toolkits.
function(forget_other_toolchain toolchain)
  if(toolchain STREQUAL MORAINE_CUDA_TOOLCHAIN)
    return()
  endif()
  file(REMOVE ${CMAKE_PLATFORM_INFO_DIR}/CMakeCUDACompiler.cmake)
  get_property(found DIRECTORY PROPERTY CACHE_VARIABLES)
  list(FILTER found INCLUDE REGEX "^(CUDA_|CUDAToolkit_)")
  list(REMOVE_ITEM found CUDAToolkit_ROOT)
  foreach(variable IN LISTS found)
    unset(${variable} CACHE)
  endforeach()
  set(MORAINE_CUDA_TOOLCHAIN "${toolchain}" CACHE INTERNAL "")
endfunction()

if(NOT MORAINE_CUDA)
  return()
endif()

choose_toolkit()
string(JSON problem GET "${answer}" problem)
if(problem)
  do_without("${problem}")
  return()
endif()

string(JSON CMAKE_CUDA_COMPILER GET "${answer}" nvcc)
string(JSON CMAKE_CUDA_HOST_COMPILER GET "${answer}" host_compiler)
string(JSON CMAKE_CUDA_ARCHITECTURES GET "${answer}" architectures)
string(JSON cuda_is_fetched GET "${answer}" is_fetched)
string(JSON cuda_needs GET "${answer}" needs)
string(JSON version_of_nvcc GET "${answer}" version)
string(JSON warning GET "${answer}" warning)
if(warning)
  message(WARNING "${warning}")
endif()

forget_other_toolchain("${CMAKE_CUDA_COMPILER} ${version_of_nvcc} ${CMAKE_CUDA_HOST_COMPILER}")
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2.
# The project's compiler links the module. An older host compiler's folder would give it that one's libstdc++.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")
find_package(CUDAToolkit REQUIRED)
message(STATUS "Building the CUDA module for ${CMAKE_CUDA_ARCHITECTURES}, with ${CMAKE_CUDA_COMPILER} "
  "${CMAKE_CUDA_COMPILER_VERSION} and ${CMAKE_CUDA_HOST_COMPILER}. It needs ${cuda_needs}")
set(cuda_usable TRUE)
